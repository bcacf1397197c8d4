"""Decoding from a static cache: the filled keys are split among blocks, whose partial results a second kernel joins.

The lengths stay on the device, so the launch is the same however full the cache is, and a CUDA graph can replay it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_SIZES = ("queries", "keys", "ahead", "behind", "lengths_step", "mask_step", "mask_key_step")
_SCANNED = tl.constexpr(1024)  # entries of a key mask that a block reads at a time


@triton.jit
def _trimmed(key_mask: tl.tensor, step: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The range without the masked keys at its ends, which may end before it starts, and whether any are inside."""
    offset = tl.arange(0, _SCANNED)
    firsts, ends, counts = end + 0 * offset, start + 0 * offset, 0 * offset
    for done in range(0, end - start, _SCANNED):
        key = start + done + offset
        is_seen = tl.load(key_mask + key.to(tl.int64) * step, key < end, 0) != 0
        firsts, ends = tl.minimum(firsts, tl.where(is_seen, key, end)), tl.where(is_seen, key + 1, ends)
        counts += is_seen.to(tl.int32)
    start, end = tl.min(firsts), tl.max(ends)
    return start, end, tl.sum(counts) < end - start


@triton.jit(do_not_specialize=_SIZES)
def attend_split(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    key_mask: tl.tensor,
    out: tl.tensor,
    q_steps: tl.tuple,
    k_steps: tl.tuple,
    v_steps: tl.tuple,
    lengths_step: tl.tensor,
    mask_step: tl.tensor,
    mask_key_step: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    ahead: tl.tensor,
    behind: tl.tensor,
    log2_scale: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
    IS_PARTIAL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A block takes all the queries of one group of heads, so each key is read once.

    A partial `out` has, for each query and split: the weighted sum of values, the highest score, the sum of weights,
    and padding. An `EARLY` kernel may start before the one ahead of it has finished.
    """
    if EARLY:
        gdc_wait()
        if IS_PARTIAL:
            gdc_launch_dependents()
    split, splits = tl.program_id(0), tl.num_programs(0)
    group, sequence = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    filled = keys
    if lengths is not None:
        filled = tl.minimum(tl.maximum(tl.load(lengths + sequence * lengths_step).to(tl.int64), 0), keys).to(tl.int32)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, is_column = row < GROUP * queries, column[None, :] < WIDTH
    head, token = group * GROUP + row // queries, row % queries
    query_at = sequence * q_steps[0] + head * q_steps[1] + token.to(tl.int64) * q_steps[2]
    query = tl.load(q + query_at[:, None] + column[None, :], is_row[:, None] & is_column, 0.0)

    position = (filled - queries + token)[:, None]
    first = tl.maximum(filled - queries - behind, 0)
    share = tl.cdiv(tl.cdiv(filled - first, splits), N) * N
    start = tl.minimum(first + split * share, filled)
    end = tl.minimum(start + share, filled)
    if key_mask is not None:
        key_mask += sequence * mask_step
        start, end, has_holes = _trimmed(key_mask, mask_key_step, start, end)
    k += sequence * k_steps[0] + group * k_steps[1]
    v += sequence * v_steps[0] + group * v_steps[1]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, or a row that has seen nothing yet would turn to NaN
    for done in range(0, end - start, N):  # from `start`, Triton would lose track of the rows' alignment
        key = start + done + tl.arange(0, N)
        wide, is_read = key.to(tl.int64), key < end
        if key_mask is not None:  # the tile's loads wait for this one, so it reaches memory only where it must
            is_read &= tl.load(key_mask + wide * mask_key_step, is_read & has_holes, 1) != 0
        tile = is_read[:, None] & is_column
        scores = tl.dot(query, tl.load(k + wide[:, None] * k_steps[2] + column[None, :], tile, 0.0).T)
        is_seen = is_read[None, :] & (key[None, :] - position <= ahead) & (position - key[None, :] <= behind)
        scores = tl.where(is_seen, scores * log2_scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        weight, peak = weight * decay + tl.sum(shares, 1), higher
        value = tl.load(v + wide[:, None] * v_steps[2] + column[None, :], tile, 0.0)
        total = tl.dot(shares.to(value.dtype), value, total * decay[:, None])

    result = (sequence * tl.num_programs(1) + group) * GROUP * queries + row
    if IS_PARTIAL:
        slot = out + (result * splits + split) * (WIDTH + 4)
        tl.store(slot + WIDTH, peak, is_row)
        tl.store(slot + WIDTH + 1, weight, is_row)
    else:
        slot = out + result * WIDTH
        total /= tl.where(weight == 0, 1.0, weight)[:, None]
    tl.store(slot[:, None] + column[None, :], total, is_row[:, None] & is_column)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    partial: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """All the loads come before any sum, so that they wait for memory together."""
    if EARLY:
        gdc_wait()
    row, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    slot, is_split = partial + (row * splits + split) * (WIDTH + 4), split < splits
    totals = tl.load(slot[:, None] + column[None, :], is_split[:, None] & (column[None, :] < WIDTH), 0.0)
    peaks, weights = tl.load(slot + WIDTH, is_split, -3e38), tl.load(slot + WIDTH + 1, is_split, 0.0)
    decay = tl.exp2(peaks - tl.max(peaks, 0))
    weight, total = tl.sum(weights * decay, 0), tl.sum(totals * decay[:, None], 0)
    tl.store(out + row * WIDTH + column, total / tl.where(weight == 0, 1.0, weight), column < WIDTH)

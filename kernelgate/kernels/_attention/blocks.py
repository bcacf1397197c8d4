"""Which blocks of keys each block of queries must visit, and which of those it sees in full.

The answer is a span of four block numbers, first <= full_first <= full_end <= end. Blocks in [full_first, full_end)
need no mask, and nothing outside [first, end) is seen. With the sides swapped, the same code serves a backward pass.
Document ids come as a contiguous [sequences, keys].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._launch import on_device

_CHUNK = tl.constexpr(128)  # blocks that one warp looks through at a time
_SIZES = ["queries", "keys", "low", "high"]


@triton.jit
def band_span(
    block: tl.tensor,
    length: tl.tensor,
    other_length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> tl.tuple:
    """For a token i of this side that sees j of the other if low <= j - i <= high."""
    top = block * OWN
    bottom = min(top + OWN, length) - 1
    end = tl.cdiv(min(max(bottom + high + 1, 0), other_length), OTHER)
    first = min(max(top + low, 0) // OTHER, end)
    full_first = min(tl.cdiv(max(bottom + low, 0), OTHER), end)
    full_end = max(min(max(top + high + 1, 0), other_length) // OTHER, full_first)
    return first, full_first, full_end, end


@triton.jit
def _within_documents(span: tl.tuple, own: tl.tensor, others: tl.tensor) -> tl.tuple:
    """Narrow a span by the least and greatest id of this block, and of each block of the other side."""
    band_first, band_full_first, band_full_end, band_end = span
    least, greatest = tl.load(own), tl.load(own + 1)
    first, full_first, full_end, end, fulls = band_end, band_end, band_first, band_first, 0
    for start in range(0, band_end - band_first, _CHUNK):  # Triton 3.5 aborts on a loop from band_first
        at = band_first + start + tl.arange(0, _CHUNK)
        their_least = tl.load(others + 2 * at, mask=at < band_end)
        their_greatest = tl.load(others + 2 * at + 1, mask=at < band_end)
        meets = (at < band_end) & (their_least <= greatest) & (their_greatest >= least)
        full = (at >= band_full_first) & (at < band_full_end) & (their_least == greatest) & (their_greatest == least)
        first = min(first, tl.min(tl.where(meets, at, band_end)))
        end = max(end, tl.max(tl.where(meets, at + 1, 0)))
        full_first = min(full_first, tl.min(tl.where(full, at, band_end)))
        full_end = max(full_end, tl.max(tl.where(full, at + 1, 0)))
        fulls += tl.sum(full.to(tl.int32))
    first = min(first, end)
    unbroken = (fulls > 0) & (fulls == full_end - full_first)  # a document may come in several pieces
    return first, tl.where(unbroken, full_first, end), tl.where(unbroken, full_end, end), end


@triton.jit(do_not_specialize=["queries", "keys"])
def find_extents(
    ids: tl.tensor,
    extents: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The least and greatest id in each block: a sequence's blocks of queries, and then its blocks of keys."""
    query_blocks = tl.cdiv(queries, M)
    blocks = query_blocks + tl.cdiv(keys, N)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    start = tl.where(block < query_blocks, keys - queries + block * M, (block - query_blocks) * N)
    stop = min(start + tl.where(block < query_blocks, M, N), keys)
    found = tl.load(ids + sequence.to(tl.int64) * keys + tl.minimum(start + tl.arange(0, M if M > N else N), stop - 1))
    tl.store(extents + 2 * tl.program_id(0), tl.min(found))
    tl.store(extents + 2 * tl.program_id(0) + 1, tl.max(found))


@triton.jit
def _find_span(
    extents: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """For this program's block, in the order of `find_extents`."""
    query_blocks = tl.cdiv(queries, M)
    block = tl.program_id(0) % (query_blocks + tl.cdiv(keys, N))
    if block < query_blocks:
        span = band_span(block, queries, keys, low, high, M, N)
    else:
        span = band_span(block - query_blocks, keys, queries, -high, -low, N, M)
    if extents is not None:
        own = extents + 2 * tl.program_id(0)
        span = _within_documents(span, own, own - 2 * block + tl.where(block < query_blocks, 2 * query_blocks, 0))
    return span


@triton.jit(do_not_specialize=_SIZES)
def find_spans(
    extents: tl.tensor,
    spans: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    span = _find_span(extents, queries, keys, low, high, M, N)
    for place in tl.static_range(4):
        tl.store(spans + 4 * tl.program_id(0) + place, span[place])


@triton.jit
def _write_lists(
    span: tl.tuple,
    lists: tl.tuple,
    row: tl.tensor,
    width: tl.tensor,
) -> None:
    first, full_first, full_end, end = span
    counts, indices, full_counts, full_indices = lists
    fulls = full_end - full_first
    tl.store(counts + row, end - first - fulls)
    tl.store(full_counts + row, fulls)
    for start in range(0, width, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        edge = first + at + tl.where(first + at >= full_first, fulls, 0)
        # Entries past the count may be prefetched, so they too name real blocks.
        tl.store(indices + row * width + at, tl.minimum(edge, width - 1), mask=at < width)
        tl.store(full_indices + row * width + at, tl.minimum(full_first + at, width - 1), mask=at < width)


@triton.jit(do_not_specialize=_SIZES)
def find_lists(
    extents: tl.tensor,
    by_query: tl.tuple,
    by_key: tl.tuple,
    low_out: tl.tensor,
    high_out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    query_blocks, key_blocks = tl.cdiv(queries, M), tl.cdiv(keys, N)
    sequence, block = tl.program_id(0) // (query_blocks + key_blocks), tl.program_id(0) % (query_blocks + key_blocks)
    span = _find_span(extents, queries, keys, low, high, M, N)
    if block < query_blocks:
        _write_lists(span, by_query, sequence.to(tl.int64) * query_blocks + block, key_blocks)
    else:
        _write_lists(span, by_key, sequence.to(tl.int64) * key_blocks + block - query_blocks, query_blocks)
    if tl.program_id(0) == 0:
        tl.store(low_out, low)
        tl.store(high_out, high)


def spans(ids: Tensor | None, queries: int, low: int, high: int, m: int, n: int) -> Tensor | None:
    """For each sequence, the spans of its blocks of m queries and then of its blocks of n keys. A band needs none."""
    if ids is None:
        return None
    extents = _extents(ids, queries, m, n)
    found = ids.new_empty((len(extents), 4), dtype=torch.int32)
    find_spans[(len(extents),)](extents, found, queries, ids.shape[1], low, high, m, n, num_warps=1)
    return found


def fill_lists(
    lists: list[Tensor], ids: Tensor | None, queries: int, keys: int, low: int, high: int, m: int, n: int
) -> None:
    """Write a BlockMask's eight tensors, in the order of its fields, and then `low` and `high`."""
    with on_device(lists[0]):
        extents = None if ids is None else _extents(ids, queries, m, n)
        find_lists[(lists[0].numel() + lists[4].numel(),)](
            extents, tuple(lists[:4]), tuple(lists[4:8]), *lists[8:], queries, keys, low, high, m, n, num_warps=1
        )


def _extents(ids: Tensor, queries: int, m: int, n: int) -> Tensor:
    sequences, keys = ids.shape
    blocks = sequences * (-(-queries // m) + -(-keys // n))
    extents = ids.new_empty((blocks, 2))
    find_extents[(blocks,)](ids, extents, queries, keys, m, n, num_warps=1)
    return extents

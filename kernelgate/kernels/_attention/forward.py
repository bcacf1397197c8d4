"""The banded forward pass: each block of queries visits only its span of keys, and masks only the span's edges."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention import blocks, tiles
from kernelgate.kernels._attention.tiles import Config, find_view, load, masked, store
from kernelgate.kernels._launch import on_device

CONFIGS = (Config(64, 64, 4, 3), Config(64, 32, 4, 2))


@triton.jit(do_not_specialize=tiles.SIZES)
def attend(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    log_sums: tl.tensor,
    ids: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group_size: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    log2_scale: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    query_blocks = tl.cdiv(queries, M)
    block = query_blocks - 1 - tl.program_id(0) % query_blocks  # under a causal mask the last has most to do
    plane = tl.program_id(0) // query_blocks
    sequence, head = plane // heads, plane % heads
    span, view = find_view(ids, spans, sequence % sequences, block, queries, keys, low, high, M, N, False)
    query = load(q, sequence, head, block * M)
    total = tl.zeros(query.shape, tl.float32)
    weight = tl.zeros((M,), tl.float32)
    peak = tl.full((M,), -3e38, tl.float32)  # finite, or a row that has seen nothing yet would turn to NaN
    for at in range(span[0], span[3]):
        scores = masked(tl.dot(query, load(k, sequence, head // group_size, at * N).T), span, view, at)
        higher = tl.maximum(peak, tl.max(scores, 1))
        # Scaled first, the two would fuse, and a huge score's share wouldn't be exactly 1. Its rounding to 16 bits
        # would then move the output, and leave a gradient in a row that has none.
        shares = tl.exp2((scores - higher[:, None]) * log2_scale)
        decay = tl.exp2((peak - higher) * log2_scale)
        weight, peak = weight * decay + tl.sum(shares, 1), higher
        value = load(v, sequence, head // group_size, at * N)
        total = tl.dot(shares.to(value.dtype), value, total * decay[:, None])
    row = block * M + tl.arange(0, M)
    tl.store(log_sums + plane.to(tl.int64) * queries + row, peak * log2_scale + tl.log2(weight), mask=row < queries)
    store(out, sequence, head, block * M, total * (1 / weight)[:, None])


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    ids: Tensor | None,
    low: int,
    high: int,
    scale: float,
) -> None:
    """Writes `out`, and the base-2 logarithm of each row's sum. The tensors are packed, and `scale` is positive."""
    batch, heads, queries, _ = q.shape
    limit = tiles.shared_limit(q.get_device())
    m, n, warps, stages = tiles.choose(CONFIGS, 1, tiles.padded_width(q), limit)
    with on_device(q):
        query_tiles, out_tiles = tiles.describe(m, q, out)
        attend[(batch * heads * -(-queries // m),)](
            *(query_tiles, *tiles.describe(n, k, v), out_tiles, log_sums),
            *(ids, blocks.spans(ids, queries, low, high, m, n), 1 if ids is None else len(ids)),
            *(heads, heads // k.shape[1], queries, k.shape[2], low, high, scale / math.log(2), m, n),
            num_warps=warps,
            num_stages=stages,
        )

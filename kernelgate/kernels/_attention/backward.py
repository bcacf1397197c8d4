"""The banded backward pass. One kernel owns the queries and another the keys, so no sum depends on timing."""

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention import blocks, tiles
from kernelgate.kernels._attention.tiles import Config, find_view, load, masked, store
from kernelgate.kernels._launch import on_device

# The tiles are square, so both kernels can use the same spans and descriptors.
CONFIGS = (Config(64, 64, 4, 3), Config(64, 64, 4, 2))
_WIDEST_FOR_ONE_WARPGROUP = 128  # whose registers hold a tile each of the keys' and the values' gradients

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=tiles.SIZES)
def query_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    d_q: tl.tensor_descriptor,
    log_sums: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group_size: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Also leaves two numbers for each query in `rows`, padded to whole blocks so that reading them needs no mask."""
    query_blocks = tl.cdiv(queries, SIZE)
    block = query_blocks - 1 - tl.program_id(0) % query_blocks
    plane = tl.program_id(0) // query_blocks
    sequence, head = plane // heads, plane % heads
    span, view = find_view(ids, spans, sequence % sequences, block, queries, keys, low, high, SIZE, SIZE, False)
    row = block * SIZE + tl.arange(0, SIZE)
    log_sum = tl.load(log_sums + plane.to(tl.int64) * queries + row, mask=row < queries, other=0.0)
    upstream = load(d_out, sequence, head, block * SIZE)
    mean = tl.sum(upstream.to(tl.float32) * load(out, sequence, head, block * SIZE).to(tl.float32), 1)
    kept = rows + (plane.to(tl.int64) * query_blocks + block) * 2 * SIZE + tl.arange(0, SIZE)
    tl.store(kept, log_sum)
    tl.store(kept + SIZE, mean)
    query = load(q, sequence, head, block * SIZE)
    total = tl.zeros(query.shape, tl.float32)
    for at in range(span[0], span[3]):
        key = load(k, sequence, head // group_size, at * SIZE)
        scores = tl.dot(query, key.T)
        d_shares = tl.dot(upstream, load(v, sequence, head // group_size, at * SIZE).T)
        shares = tl.exp2(masked(scores, span, view, at) * (scale * _LOG2_E) - log_sum[:, None])
        total = tl.dot((shares * (d_shares - mean[:, None])).to(key.dtype), key, total)
    store(d_q, sequence, head, block * SIZE, total * scale)


@triton.jit(do_not_specialize=tiles.SIZES)
def key_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    d_k: tl.tensor_descriptor,
    d_v: tl.tensor_descriptor,
    rows: tl.tensor,
    ids: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group_size: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    block, plane = tl.program_id(0) % tl.cdiv(keys, SIZE), tl.program_id(0) // tl.cdiv(keys, SIZE)
    sequence, group = plane // (heads // group_size), plane % (heads // group_size)
    span, view = find_view(ids, spans, sequence % sequences, block, queries, keys, low, high, SIZE, SIZE, True)
    key, value = load(k, sequence, group, block * SIZE), load(v, sequence, group, block * SIZE)
    d_key, d_value = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    for step in range(group_size * (span[3] - span[0])):  # one loop, so that the pipeline runs on from head to head
        at, head = span[0] + step // group_size, group * group_size + step % group_size
        query, upstream = load(q, sequence, head, at * SIZE), load(d_out, sequence, head, at * SIZE)
        kept = (
            rows
            + ((sequence * heads + head).to(tl.int64) * tl.cdiv(queries, SIZE) + at) * 2 * SIZE
            + tl.arange(0, SIZE)
        )
        log_sum, mean = tl.load(kept), tl.load(kept + SIZE)
        scores = tl.dot(key, query.T)
        d_shares = tl.dot(value, upstream.T)
        shares = tl.exp2(masked(scores, span, view, at) * (scale * _LOG2_E) - log_sum[None, :])
        d_value = tl.dot(shares.to(query.dtype), upstream, d_value)
        d_key = tl.dot((shares * (d_shares - mean[None, :])).to(query.dtype), query, d_key)
    store(d_v, sequence, group, block * SIZE, d_value)
    store(d_k, sequence, group, block * SIZE, d_key * scale)


def launch(
    saved: tuple[Tensor, ...],
    d_out: Tensor,
    gradients: tuple[Tensor, ...],
    ids: Tensor | None,
    low: int,
    high: int,
    scale: float,
) -> None:
    """`saved` is the forward pass's q, k, v, out and log_sums. The gradients of the first three are written."""
    (q, k, v, out, log_sums), (d_q, d_k, d_v) = saved, gradients
    (batch, heads, queries, _), (_, groups, keys, _) = q.shape, k.shape
    size, _, warps, stages = tiles.choose(CONFIGS, 2, tiles.padded_width(q), tiles.shared_limit(q.get_device()))
    query_blocks, key_blocks = batch * heads * -(-queries // size), batch * groups * -(-keys // size)
    rows = log_sums.new_empty(query_blocks, 2, size)
    with on_device(q):
        inputs, spans = tiles.describe(size, q, k, v, d_out), blocks.spans(ids, queries, low, high, size, size)
        rest = rows, ids, spans, 1 if ids is None else len(ids), heads, heads // groups, queries, keys, low, high, scale
        options = {"SIZE": size, "num_warps": warps, "num_stages": stages}
        query_gradients[(query_blocks,)](*inputs, *tiles.describe(size, out, d_q), log_sums, *rest, **options)
        if tiles.padded_width(q) > _WIDEST_FOR_ONE_WARPGROUP:
            options["num_warps"] = 2 * warps
        key_gradients[(key_blocks,)](*inputs, *tiles.describe(size, d_k, d_v), *rest, **options)

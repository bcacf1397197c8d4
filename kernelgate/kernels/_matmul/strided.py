"""Triton matmuls that take any strides: a block for each tile, or persistent blocks, with or without Stream-K."""

import torch
import triton
import triton.language as tl

from kernelgate.kernels._launch import on_device
from kernelgate.kernels._matmul.operands import is_exact_fp32
from kernelgate.kernels._matmul.plan import Plan

FIX_UP_SUMS, FIX_UP_SLOTS = 512, 8  # what a block adds at a time
SCHEDULE = ("tiles_m", "tiles_n", "group", "steps", "whole", "split", "sharers")  # no reason to compile again


@triton.jit
def corner(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top = tile // (group * tiles_n) * group
    height = min(tiles_m - top, group)
    within = tile % (group * tiles_n)
    return (top + within % height) * M, within // height * N


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor, K: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    # Hopper keeps only about 14 bits of an FP8 sum, unless it is told to add each step's in fp32.
    return tl.dot(left, right, sums, input_precision=PRECISION, max_num_imprecise_acc=K)


@triton.jit
def _sums(
    a: tl.tuple,
    b: tl.tuple,
    sizes: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A matrix is its pointer and its two strides."""
    m, n, k = sizes
    depth = tl.arange(0, K)
    start = tl.cast(first, tl.int64) * K + depth
    left = a[0] + rows[:, None] * a[1] + start[None, :] * a[2]
    right = b[0] + start[:, None] * b[1] + cols[None, :] * b[2]
    sums = tl.zeros((rows.shape[0], cols.shape[0]), tl.float32)
    for step in range(first, last):
        inside = depth < k - step * K
        x = tl.load(left, mask=(rows < m)[:, None] & inside[None, :], other=0.0)
        y = tl.load(right, mask=inside[:, None] & (cols < n)[None, :], other=0.0)
        sums = add_product(x, y, sums, K, PRECISION)
        left += tl.cast(a[2], tl.int64) * K
        right += tl.cast(b[1], tl.int64) * K
    return sums


@triton.jit
def _store(out: tl.tuple, sizes: tl.tuple, rows: tl.tensor, cols: tl.tensor, sums: tl.tensor) -> None:
    inside = (rows < sizes[0])[:, None] & (cols < sizes[1])[None, :]
    tl.store(out[0] + rows[:, None] * out[1] + cols[None, :] * out[2], sums, mask=inside)


@triton.jit
def _span(start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return start.to(tl.int64) + tl.arange(0, SIZE)


@triton.jit(do_not_specialize=SCHEDULE)
def matmul_strided(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    partials: tl.tensor,
    sizes: tl.tuple,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    whole: tl.tensor,
    split: tl.tensor,
    sharers: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    worker = tl.program_id(0)
    for tile in range(worker, whole, tl.num_programs(0)):
        row, col = corner(tile, tiles_m, tiles_n, group, M, N)
        rows, cols = _span(row, M), _span(col, N)
        _store(out, sizes, rows, cols, _sums(a, b, sizes, rows, cols, 0, steps, K, PRECISION))

    if partials is not None:
        total = split.to(tl.int64) * steps
        at = (min(worker, sharers) * total // sharers).to(tl.int32)
        end = (min(worker + 1, sharers) * total // sharers).to(tl.int32)
        while at < end:
            index, first = at // steps, at % steps
            last = min(steps, first + end - at)
            top, left = corner(whole + index, tiles_m, tiles_n, group, M, N)
            down, along = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
            piece = _sums(a, b, sizes, _span(top, M), _span(left, N), first, last, K, PRECISION)
            tl.store(partials + ((worker + index) * M + down) * N + along, piece, mask=down < sizes[0] - top)
            at += last - first


@triton.jit(do_not_specialize=SCHEDULE)
def matmul_strided_fix_up(
    out: tl.tuple,
    partials: tl.tensor,
    sizes: tl.tuple,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    whole: tl.tensor,
    split: tl.tensor,
    sharers: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    index, down = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    total, start = split.to(tl.int64) * steps, index.to(tl.int64) * steps
    first = index + (((start + 1) * sharers - 1) // total).to(tl.int32)
    last = index + (((start + steps) * sharers - 1) // total).to(tl.int32)
    row, col = corner(whole + index, tiles_m, tiles_n, group, M, N)
    rows = row.to(tl.int64) + down
    sums = tl.zeros((SLOTS, ROWS, N), tl.float32)
    for batch in range(first, last + 1, SLOTS):
        slots = batch + tl.arange(0, SLOTS)[:, None, None]
        places = partials + (slots * M + down[None, :, None]) * N + tl.arange(0, N)[None, None, :]
        sums += tl.load(places, mask=(slots <= last) & (rows < sizes[0])[None, :, None], other=0.0)
    _store(out, sizes, rows, _span(col, N), tl.sum(sums, axis=0))


def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
    tile, sizes = plan.tile, (*out.shape, a.shape[1])
    left, right, result = ((matrix, *matrix.stride()) for matrix in (a, b, out))
    partials = out.new_empty(plan.partial_sums, dtype=torch.float32) if plan.split else None
    schedule = (plan.tiles_m, plan.tiles_n, plan.group, plan.steps, plan.whole, plan.split, plan.sharers)
    common = (result, partials, sizes, *schedule, tile.m, tile.n)
    precision = "ieee" if is_exact_fp32(a.dtype) else "tf32"
    with on_device(a):
        matmul_strided[(plan.workers,)](
            left, right, *common, tile.k, precision, num_warps=tile.warps, num_stages=tile.stages
        )
        if plan.split:
            rows = FIX_UP_SUMS // tile.n
            matmul_strided_fix_up[(plan.split, tile.m // rows)](*common, rows, FIX_UP_SLOTS)

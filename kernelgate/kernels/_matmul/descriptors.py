"""Triton matmuls in which TMA moves all the data: a persistent one, and one with warps that only load."""

import contextvars

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate.kernels._launch import need_context, on_device
from kernelgate.kernels._matmul.plan import Plan
from kernelgate.kernels._matmul.strided import add_product, corner

SCHEDULE = ("tiles_m", "tiles_n", "group", "steps")


@triton.jit(do_not_specialize=SCHEDULE)
def matmul_persistent_tma(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
) -> None:
    # The store counts tiles by itself. If it shared the loop's counter, the compiler couldn't start the next tile's
    # loads before this tile's store.
    finished = tl.program_id(0) - tl.num_programs(0)
    tl.assume(steps > 0)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        row, col = corner(tile, tiles_m, tiles_n, group, M, N)
        sums = tl.zeros((M, N), tl.float32)
        for step in range(steps):
            left = a.load([step * K, row]).T if A_TRANSPOSED else a.load([row, step * K])
            right = b.load([col, step * K]).T if B_TRANSPOSED else b.load([step * K, col])
            sums = add_product(left, right, sums, K, "tf32")

        finished += tl.num_programs(0)
        out_row, out_col = corner(finished, tiles_m, tiles_n, group, M, N)
        # Stored in halves: the shared memory that this saves holds one more stage of loads.
        near, far = sums.reshape(M, 2, N // 2).permute(0, 2, 1).split()
        out.store([out_row, out_col], near.to(out.dtype))
        out.store([out_row, out_col + N // 2], far.to(out.dtype))


@triton.jit(do_not_specialize=(*SCHEDULE, "m", "n", "k"))
def matmul_specialized(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_pitch: tl.tensor,
    b_pitch: tl.tensor,
    out_pitch: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
) -> None:
    """One tile, with descriptors made here: Hopper's pass refuses a persistent loop, and the host's descriptors."""
    left = tl.make_tensor_descriptor(a, [m, k], [a_pitch, 1], [M, K])
    if B_TRANSPOSED:
        right = tl.make_tensor_descriptor(b, [n, k], [b_pitch, 1], [N, K])
    else:
        right = tl.make_tensor_descriptor(b, [k, n], [b_pitch, 1], [K, N])
    result = tl.make_tensor_descriptor(out, [m, n], [out_pitch, 1], [M, N])
    row, col = corner(tl.program_id(0), tiles_m, tiles_n, group, M, N)
    sums = tl.zeros((M, N), tl.float32)
    for step in tl.range(0, steps, warp_specialize=True):
        x = left.load([row, step * K])
        y = right.load([col, step * K]).T if B_TRANSPOSED else right.load([step * K, col])
        sums = tl.dot(x, y, sums)
    result.store([row, col], sums.to(result.dtype))


def launch_persistent(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
    """TMA can reach all three, and `out` lies by rows."""
    tile = plan.tile
    with on_device(a):
        need_context(a)
        matmul_persistent_tma[(plan.workers,)](
            _descriptor(a, tile.m, tile.k),
            _descriptor(b, tile.k, tile.n),
            _descriptor(out, tile.m, tile.n // 2),
            *(plan.tiles_m, plan.tiles_n, plan.group, plan.steps),
            *(tile.m, tile.n, tile.k, a.stride(1) != 1, b.stride(1) != 1),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def launch_specialized(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
    """TMA can reach all three, and `a` and `out` lie by rows."""
    tile, transposed = plan.tile, b.stride(1) != 1

    def run() -> None:
        triton.set_allocator(lambda size, alignment, stream: out.new_empty(size, dtype=torch.int8))
        matmul_specialized[(plan.whole,)](
            *(a, b, out, *out.shape, a.shape[1], a.stride(0), b.stride(int(transposed)), out.stride(0)),
            *(plan.tiles_m, plan.tiles_n, plan.group, plan.steps, tile.m, tile.n, tile.k, transposed),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    with on_device(a):
        contextvars.copy_context().run(run)  # Triton's allocator is a context variable, and the program's must stay


def _descriptor(matrix: torch.Tensor, rows: int, cols: int) -> TensorDescriptor:
    if matrix.stride(1) != 1:
        matrix, rows, cols = matrix.T, cols, rows
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [rows, cols])

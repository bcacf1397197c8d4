"""The kernels that the Triton probes launch. A name that a release lacks fails only the kernel that uses it."""

import triton
import triton.language as tl


@triton.jit
def double(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)
    tl.store(out + at, 2 * tl.load(x + at))


@triton.jit
def double_tiles(x: "tl.tensor_descriptor", out: "tl.tensor_descriptor", TILE: tl.constexpr) -> None:
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    out.store([row, col], 2 * x.load([row, col]))


@triton.jit
def transpose_blocks(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    source = tl.make_block_ptr(x, (SIZE, SIZE), (SIZE, 1), (row, col), (TILE, TILE), (1, 0))
    target = tl.make_block_ptr(out, (SIZE, SIZE), (1, SIZE), (row, col), (TILE, TILE), (0, 1))
    tl.store(target, tl.load(source, boundary_check=(0, 1)), boundary_check=(0, 1))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, out: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def specialized_dot(a: tl.tensor, b: tl.tensor, out: tl.tensor, depth: tl.tensor, SIZE: tl.constexpr) -> None:
    """One tile of a @ b.T, with descriptors made here: Hopper's pass refuses many other loops."""
    STEP: tl.constexpr = 64
    left = tl.make_tensor_descriptor(a, [SIZE, depth], [depth, 1], [SIZE, STEP])
    right = tl.make_tensor_descriptor(b, [SIZE, depth], [depth, 1], [SIZE, STEP])
    result = tl.make_tensor_descriptor(out, [SIZE, SIZE], [SIZE, 1], [SIZE, SIZE])
    row, col = tl.program_id(0) * SIZE, tl.program_id(1) * SIZE
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for step in tl.range(0, tl.cdiv(depth, STEP), warp_specialize=True):
        total = tl.dot(left.load([row, step * STEP]), right.load([col, step * STEP]).T, total)
    result.store([row, col], total.to(tl.float16))


@triton.jit
def dot_scaled(
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    row = tl.arange(0, SIZE)[:, None]
    packed = row * ROW_BYTES + tl.arange(0, ROW_BYTES)[None, :]
    blocks = row * (SIZE // 32) + tl.arange(0, SIZE // 32)[None, :]
    left, right = tl.load(a + packed), tl.load(b + packed).T
    product = tl.dot_scaled(left, tl.load(a_scales + blocks), FORMAT, right, tl.load(b_scales + blocks), FORMAT)
    tl.store(out + row * SIZE + tl.arange(0, SIZE)[None, :], product)

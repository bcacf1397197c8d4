"""MXFP4 times MXFP4, on tensor cores that apply the block scales themselves."""

import torch
import triton
import triton.language as tl

from kernelgate.kernels._launch import on_device
from kernelgate.kernels._linear.operands import pack
from kernelgate.kernels._quantize import Quantized

# Three stages of these tiles fit the 99 KB of shared memory that the smallest Blackwell has.
TILE, STEP_BLOCKS = 128, 8
OPTIONS = {"num_warps": 4, "num_stages": 3}


@triton.jit
def _operand(
    data: tl.tensor, scales: tl.tensor, row: tl.tensor, step: tl.tensor, blocks: tl.tensor, STEP_BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    byte = step * STEP_BLOCKS * 16 + tl.arange(0, STEP_BLOCKS * 16)[None, :]
    block = step * STEP_BLOCKS + tl.arange(0, STEP_BLOCKS)[None, :]
    return (
        tl.load(data + row * blocks * 16 + byte, mask=byte < blocks * 16, other=0),
        tl.load(scales + row * blocks + block, mask=block < blocks, other=0),
    )


@triton.jit(do_not_specialize=["rows"])
def linear_block_scaled(
    x: tl.tensor,
    x_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    blocks: tl.tensor,
    TILE: tl.constexpr,
    STEP_BLOCKS: tl.constexpr,
) -> None:
    across = tl.cdiv(features, TILE)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    feature = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(blocks, STEP_BLOCKS)):
        a, a_scales = _operand(x, x_scales, tl.minimum(row, rows - 1), step, blocks, STEP_BLOCKS)
        b, b_scales = _operand(data, scales, tl.minimum(feature, features - 1)[:, None], step, blocks, STEP_BLOCKS)
        total = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", total)
    feature = feature[None, :]
    if bias is not None:
        total += tl.load(bias + feature, mask=feature < features).to(tl.float32)
    tl.store(out + row * features + feature, total.to(out.dtype.element_ty), mask=(row < rows) & (feature < features))


def launch(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
    rows, (features, blocks) = x.numel() // weight.cols, weight.scales.shape
    packed, out = pack(x, weight.format), x.new_empty((*x.shape[:-1], features))
    operands = packed.data, packed.scales, weight.data, weight.scales, bias, out
    with on_device(x):
        grid = (-(-rows // TILE) * -(-features // TILE),)
        linear_block_scaled[grid](*operands, rows, features, blocks, TILE, STEP_BLOCKS, **OPTIONS)
    return out

"""Any number of rows times a packed weight, which is decoded tile by tile on its way to the tensor cores."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kernelgate.kernels._launch import on_device
from kernelgate.kernels._quantize.formats import FORMATS, Quantized


class Config(NamedTuple):
    rows: int
    features: int
    cols: int
    warps: int
    stages: int


@functools.lru_cache(maxsize=1024)
def choose(rows: int, bits: int) -> Config:
    if rows > 32:
        return Config(128, 128, 64, 8, 3)
    # Six-bit codes come out of their words in an order that is costly to share between warps.
    return Config(16, 32, 256, 4, 3) if bits == 4 else Config(16, 16, 128, 1, 3)


@triton.jit
def _values(codes: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Set down in an fp16, a code's bits are its value over a power of two, subnormal or not."""
    WIDTH: tl.constexpr = EXPONENT + MANTISSA
    bits = (codes & ((1 << WIDTH) - 1)) << (10 - MANTISSA) | (codes & (1 << WIDTH)) << (15 - WIDTH)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (16 - (1 << (EXPONENT - 1))))


@triton.jit
def _codes(
    words: tl.tensor, start: tl.tensor, blocks: tl.tensor, COLS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The codes of each feature's COLS weights from `start`, with stray bits above them."""
    if BITS == 4:
        at = start // 8 + tl.arange(0, COLS // 8)[None, :]
        eights = tl.load(words + at, mask=at < blocks * (BLOCK // 8), other=0)
        return eights[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]
    else:  # noqa: RET505 (Triton compiles what follows a return)
        at = start // 16 + tl.arange(0, COLS // 16)[None, :]
        inside = at < 2 * blocks
        a = tl.load(words + 3 * at, mask=inside, other=0)
        b = tl.load(words + 3 * at + 1, mask=inside, other=0)
        c = tl.load(words + 3 * at + 2, mask=inside, other=0)
        fours = tl.join(tl.join(a, b >> 16 | c << 16), tl.join(a >> 24 | b << 8, c >> 8))
        return tl.join(tl.join(fours, fours >> 12), tl.join(fours >> 6, fours >> 18))


@triton.jit(do_not_specialize=["rows", "has_tensor_scale", "has_bias"])
def linear_tiles(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    cols: tl.tensor,
    blocks: tl.tensor,
    has_tensor_scale: tl.tensor,
    has_bias: tl.tensor,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    BITS: tl.constexpr = 1 + EXPONENT + MANTISSA
    groups = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    feature = (tl.program_id(0) // groups).to(tl.int64) * FEATURES + tl.arange(0, FEATURES)[:, None]
    first_block = tl.minimum(feature, features - 1) * blocks
    words = data.to(tl.pointer_type(tl.uint32)) + first_block * (BLOCK * BITS // 32)
    unit = tl.load(tensor_scale.to(tl.pointer_type(tl.float32)), mask=has_tensor_scale != 0, other=1.0)

    total = tl.zeros((FEATURES, ROWS), tl.float32)
    for step in range(tl.cdiv(cols, COLS)):
        block = step * (COLS // BLOCK) + tl.arange(0, COLS // BLOCK)[None, :]
        scale = tl.load(scales + first_block + block, mask=block < blocks, other=0).to(tl.uint32)
        if BLOCK == 32:
            factor = tl.where(scale == 255, float("nan"), tl.maximum(scale << 23, 1 << 22).to(tl.float32, bitcast=True))
        else:
            factor = tl.where(scale & 127 == 127, float("nan"), _values(scale, 4, 3)) * unit
        codes = _codes(words, step * COLS, blocks, COLS, BITS, BLOCK).reshape(FEATURES, COLS // BLOCK, BLOCK)
        weights = (_values(codes, EXPONENT, MANTISSA) * factor[:, :, None]).to(x.dtype.element_ty)
        col = step * COLS + tl.arange(0, COLS)[:, None]
        inputs = tl.load(x + row * cols + col, mask=(row < rows) & (col < cols), other=0)
        total = tl.dot(weights.reshape(FEATURES, COLS), inputs, total)
    total += tl.load(bias + feature, mask=(feature < features) & (has_bias != 0), other=0).to(tl.float32)
    tl.store(out + row * features + feature, total.to(out.dtype.element_ty), mask=(row < rows) & (feature < features))


def launch(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None, config: Config | None = None) -> torch.Tensor:
    data, scales, format, cols, tensor_scale = weight
    rows, (features, blocks), form = x.numel() // cols, scales.shape, FORMATS[format]
    c = config or choose(rows, form.bits)
    out = x.new_empty((*x.shape[:-1], features))
    # Flags spare a compile for each combination. What is absent is never read, so any tensor can stand in.
    optional = data if tensor_scale is None else tensor_scale, x if bias is None else bias
    given = int(tensor_scale is not None), int(bias is not None)
    with on_device(x):
        linear_tiles[(-(-rows // c.rows) * -(-features // c.features),)](
            *(x, data, scales, *optional, out, rows, features, cols, blocks, *given),
            *(form.exponent_bits, form.mantissa_bits, form.block, c.rows, c.features, c.cols),
            num_warps=c.warps,
            num_stages=c.stages,
        )
    return out

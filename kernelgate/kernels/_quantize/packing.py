"""Quantising in one pass. A thread takes a run of 16 values, which makes whole words at 4 bits and at 6."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kernelgate.kernels._launch import allocator, on_device
from kernelgate.kernels._quantize.codes import (
    EXPONENT,
    as_bits,
    as_float,
    decode,
    encode,
    halves,
    in_rows,
    quarters,
    to_quads,
)
from kernelgate.kernels._quantize.formats import FORMATS, Format, Quantized
from kernelgate.kernels._triton_launch import Launch

TILE, WARPS = 2048, 2  # two runs a thread: one is slower on large tensors, and four on small ones


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _load_runs(starts: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """16 bytes at a time, since Triton would spread a wider load's row over several threads."""
    at, inside = starts.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 4)[None, :], inside[:, None]
    words = _beside(tl.load(at, inside), tl.load(at + 4, inside))
    if starts.dtype.element_ty == tl.float32:
        values = as_float(_beside(words, _beside(tl.load(at + 8, inside), tl.load(at + 12, inside))))
    else:
        values = halves(words, starts.dtype.element_ty)
    return values


@triton.jit
def _load_four(starts: tl.tensor, rest: tl.tensor, FROM: tl.constexpr) -> tl.tensor:
    """One at a time, for rows that may start anywhere."""
    even = tl.join(tl.load(starts + FROM, rest > FROM, 0), tl.load(starts + FROM + 2, rest > FROM + 2, 0))
    odd = tl.join(tl.load(starts + FROM + 1, rest > FROM + 1, 0), tl.load(starts + FROM + 3, rest > FROM + 3, 0))
    return tl.interleave(even, odd).to(tl.float32)


@triton.jit
def divide(sizes: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Multiply by a reciprocal held in two floats: one alone would tip ties either way, and `div_rn` is slow.

    The result lies on the same side of each E2M1 and E4M3 tie as the fp32 quotient. A test tries every divisor.
    """
    high = 1.0 / divisor  # approximate, on a GPU
    high = tl.fma(tl.fma(-divisor, high, 1.0), high, high)
    error = tl.fma(-divisor, high, 1.0)
    # The series goes on with error². A quarter more breaks the tie that a mantissa of all ones makes.
    low = tl.fma(error * 1.25, error, error) * high
    return tl.fma(sizes, high, sizes * low)


@triton.jit(do_not_specialize=["blocks", "ragged_cols"])
def pack_blocks(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    blocks: tl.tensor,
    ragged_cols: tl.tensor,
    E: tl.constexpr,
    M: tl.constexpr,
    BLOCK: tl.constexpr,
    PTX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    BITS: tl.constexpr = 1 + E + M
    TOP_EXPONENT: tl.constexpr = 1 << (E - 1)
    LARGEST: tl.constexpr = (2.0 - 1.0 / (1 << M)) * (1 << TOP_EXPONENT)
    first = tl.program_id(0).to(tl.int64) * (TILE // BLOCK)
    # Hiding that runs are consecutive keeps each in one thread to the end, with no trip through shared memory.
    run = tl.max_contiguous(tl.arange(0, TILE // 16), 1)
    inside = run < tl.minimum(blocks - first, TILE // BLOCK).to(tl.int32) * (BLOCK // 16)
    if ragged_cols is None:
        values = _load_runs(x + first * BLOCK + run * 16, inside)
    else:
        at, rest = in_rows(x, first, run, ragged_cols, 16, BLOCK)
        rest = tl.where(inside, rest, 0)
        low = _beside(_load_four(at, rest, 0), _load_four(at, rest, 4))
        values = _beside(low, _beside(_load_four(at, rest, 8), _load_four(at, rest, 12)))

    sizes = tl.abs(values)
    top = tl.max(as_bits(sizes), 1)  # as integers, where NaN is the largest
    if BLOCK == 32:
        top = tl.max(tl.reshape(top, (TILE // 32, 2)), 1)
        top = tl.reshape(tl.broadcast_to(top[:, None], (TILE // 32, 2)), (TILE // 16,))
        valid = top < EXPONENT
        scale = tl.maximum((top >> 23) - TOP_EXPONENT, 0)
        sizes = tl.minimum(sizes, as_float(tl.maximum(scale << 23, 1 << 22))[:, None] * LARGEST)
        factor = as_float((254 - scale) << 23)[:, None]
        scale = tl.where(valid, scale, 255)
    else:
        valid, unit, factor = top < EXPONENT, 1.0, 1.0
        if tensor_scale is not None:
            unit = tl.load(tensor_scale)
            valid &= (as_bits(unit) > 0) & (as_bits(unit * LARGEST) < EXPONENT)
            factor = tl.where(unit < 1, 2.0**60, 2.0**-60)  # taken out of each quotient, to keep reciprocals in range
        reach = tl.full((1,), LARGEST, tl.float32) * unit
        scale = encode(divide(tl.minimum(as_float(top), reach * 448.0), reach * factor), factor, 4, 3)
        divisor = decode(scale << 24, 4, 3)[:, None] * unit
        sizes = divide(tl.minimum(sizes, divisor * LARGEST), tl.where(divisor > 0, divisor, 1.0) * factor)
        scale = tl.where(valid, scale, 127)
    tl.store(scales + first + run // (BLOCK // 16), scale.to(tl.uint8), inside)

    quads = to_quads(sizes, factor, as_bits(values), E, M, PTX)
    a, b, c, d = quarters(quads & tl.where(valid, (1 << (4 * BITS)) - 1, 0)[:, None])
    data += first * (BLOCK * BITS // 8)
    run, inside = run[:, None], inside[:, None]
    if BITS == 4:
        low, high = (a | b << 16).to(tl.uint32).to(tl.uint64), (c | d << 16).to(tl.uint32).to(tl.uint64)
        tl.store(data.to(tl.pointer_type(tl.uint64)) + run, low | high << 32, inside)
    else:
        words = data.to(tl.pointer_type(tl.int32)) + 3 * run
        tl.store(words, a | b << 24, inside)
        tl.store(words + 1, b >> 8 | c << 16, inside)
        tl.store(words + 2, c >> 16 | d << 8, inside)


def _ptx(form: Format) -> str:
    """Four floats to four codes. The instruction puts its first operand in the upper half."""
    cvt = f"cvt.rn.satfinite.e{form.exponent_bits}m{form.mantissa_bits}x2.f32"
    pair, word = ("b8", "{low, high, low, high}") if form.bits == 4 else ("b16", "{low, high}")
    return f"{{.reg .{pair} low, high; {cvt} low, $2, $1; {cvt} high, $4, $3; mov.b32 $0, {word};}}"


@functools.cache
def constants(format: str, hardware: bool) -> tuple[Any, ...]:
    form = FORMATS[format]
    return form.exponent_bits, form.mantissa_bits, form.block, _ptx(form) if hardware else None, TILE


def prepare(x: torch.Tensor, format: str, hardware: bool) -> Callable[..., Quantized]:
    """For contiguous, aligned tensors like this one, with the op's signature. A tensor scale is in all or none."""
    form, (*rows, cols), device = FORMATS[format], x.shape, x.get_device()
    blocks = math.prod(rows) * form.blocks(cols)
    new_data = allocator(device, (*rows, form.blocks(cols) * form.block_bytes), torch.uint8)
    new_scales = allocator(device, (*rows, form.blocks(cols)), torch.uint8)
    arguments = blocks, cols if cols % form.block else None, *constants(format, hardware)
    # Codes are summed with rubbish above them, which may overflow.
    options = {"num_warps": WARPS, "sanitize_overflow": False}
    run = Launch(pack_blocks, (-(-blocks * form.block // TILE), 1, 1), *arguments, **options).run

    def pack(x: torch.Tensor, format: str = format, tensor_scale: torch.Tensor | None = None) -> Quantized:
        data, scales = new_data(), new_scales()
        with on_device(x):
            run(x, data, scales, tensor_scale)
        return Quantized(data, scales, format, cols, tensor_scale)

    return pack


def launch(
    x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None, hardware: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    packed = prepare(x, format, hardware)(x, format, tensor_scale)
    return packed.data, packed.scales

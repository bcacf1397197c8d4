"""Dequantising in one pass. A thread takes a run of values that makes 16 bytes, so that stores cover whole lines."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kernelgate.kernels._launch import allocator, on_device
from kernelgate.kernels._quantize.codes import from_quads, in_rows, scale_value
from kernelgate.kernels._quantize.formats import FORMATS, Format, Quantized
from kernelgate.kernels._triton_launch import Launch

TILE, WARPS = 2048, 4


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside).to(tl.int32)


@triton.jit
def _load_quads(data: tl.tensor, run: tl.tensor, inside: tl.tensor, RUN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """A run is 2, 3, 4 or 6 bytes, read in the widest pieces that are aligned."""
    if BITS == 4 and RUN == 8:
        word = _load(data.to(tl.pointer_type(tl.int32)) + run, inside)
        quads = tl.interleave(word, word >> 16)
    elif BITS == 4:
        quads = _load(data.to(tl.pointer_type(tl.uint16)) + run, inside)
    elif RUN == 8:
        at = data.to(tl.pointer_type(tl.uint16)) + 3 * run
        middle = _load(at + 1, inside)
        quads = tl.interleave(_load(at, inside) | middle << 16, middle >> 8 | _load(at + 2, inside) << 8)
    else:
        at = data + 3 * run
        quads = _load(at, inside) | _load(at + 1, inside) << 8 | _load(at + 2, inside) << 16
    return quads


@triton.jit(do_not_specialize=["blocks", "ragged_cols"])
def unpack_blocks(
    out: tl.tensor,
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
    RUN: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    first = tl.program_id(0).to(tl.int64) * (TILE // BLOCK)
    # Hiding that runs are consecutive keeps each in one thread to the end, with no trip through shared memory.
    run = tl.max_contiguous(tl.arange(0, TILE // RUN), 1)
    inside = run < tl.minimum(blocks - first, TILE // BLOCK).to(tl.int32) * (BLOCK // RUN)
    quads = _load_quads(data + first * (BLOCK * BITS // 8), run, inside, RUN, BITS)
    code = _load(scales + first + run // (BLOCK // RUN), inside)
    scale = scale_value(code, tensor_scale, BLOCK)
    values = tl.reshape(from_quads(quads, E, M, PTX), (TILE // RUN, RUN)) * scale[:, None]
    values, within = values.to(out.dtype.element_ty), tl.arange(0, RUN)[None, :]
    if ragged_cols is None:
        tl.store(out + first * BLOCK + (run[:, None] * RUN + within), values, inside[:, None])
    else:
        at, rest = in_rows(out, first, run, ragged_cols, RUN, BLOCK)
        tl.store(at[:, None] + within, values, within < tl.where(inside, rest, 0)[:, None])


def _ptx(form: Format) -> str:
    """Four codes to two pairs of fp16, which holds every value of these formats."""
    cvt = f"cvt.rn.f16x2.e{form.exponent_bits}m{form.mantissa_bits}x2"
    pair, parts = ("b8", "low, high, third, fourth") if form.bits == 4 else ("b16", "low, high")
    return f"{{.reg .{pair} {parts}; mov.b32 {{{parts}}}, $2; {cvt} $0, low; {cvt} $1, high;}}"


@functools.cache
def constants(format: str, hardware: bool) -> tuple[Any, ...]:
    form = FORMATS[format]
    return form.exponent_bits, form.mantissa_bits, form.block, _ptx(form) if hardware else None, TILE


def prepare(q: Quantized, dtype: torch.dtype, hardware: bool) -> Callable[..., torch.Tensor]:
    """For contiguous tensors like these, whose data are aligned, with the op's signature."""
    block, blocks = FORMATS[q.format].block, q.scales.numel()
    new = allocator(q.data.get_device(), (*q.data.shape[:-1], q.cols), dtype)
    arguments = blocks, q.cols if q.cols % block else None, *constants(q.format, hardware)
    run = Launch(unpack_blocks, (-(-blocks * block // TILE), 1, 1), *arguments, num_warps=WARPS).run

    def unpack(q: Quantized, dtype: torch.dtype = dtype) -> torch.Tensor:
        out = new()
        with on_device(out):
            run(out, q.data, q.scales, q.tensor_scale)
        return out

    return unpack


def launch(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    cols: int,
    tensor_scale: torch.Tensor | None,
    dtype: torch.dtype,
    hardware: bool,
) -> torch.Tensor:
    q = Quantized(data, scales, format, cols, tensor_scale)
    return prepare(q, dtype, hardware)(q)

"""Launching radix.cu, after maxima.cu if the rows are long."""

import ctypes
import functools
from ctypes import c_bool, c_int, c_longlong, c_uint
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._topk.rows import VECTOR_BYTES, as_rows, is_aligned, results

SOURCE = Path(__file__).with_suffix(".cu")
MAXIMA_SOURCE = SOURCE.with_name("maxima.cu")

_MOST_HELD = 16384  # elements in a block's registers, if two blocks are to fit on an SM
_MOST_LEVELS = 6  # segments of 16 bring 2^31 columns within that in five steps
_MAXIMA_THREADS, _MAXIMA_VECTORS = 256, 4
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of the mantissa, once widened to fp32


class _Level(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", c_longlong), ("cols", c_uint))


class Config(NamedTuple):
    widths: tuple[int, ...]  # of each level of maxima
    shift: int  # a segment is 2^shift elements
    threads: int
    items: int  # in each thread
    room: int  # for candidates
    early: bool = False
    few: int = 64


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def choose(cols: int, k: int, itemsize: int, by_segments: bool, few: bool, shift=None, items=None) -> Config:
    per_vector = VECTOR_BYTES // itemsize
    widths: list[int] = []
    held = cols
    if by_segments:
        sizes = [size for size in (per_vector << more for more in range(6)) if k * size <= min(cols, _MOST_HELD)]
        size = 1 << shift if shift else min(sizes, key=lambda size: cols // size + k * size)
        while not widths or held > _MOST_HELD:
            held = _round_up(-(-(held + per_vector - 1) // size), per_vector)
            widths.append(held)
        held, shift = max(held, k * size), size.bit_length() - 1
    items = items or (8 if held <= (8192 if few else 512) else 16 if few or held <= 1024 else 32)
    items = min(items, 16) if by_segments else items
    threads = _round_up(-(-held // items), 32)
    return Config(tuple(widths), shift or 0, threads, items, _round_up(k + max(64, held // 32), 32))


def defines(config: Config, dtype: torch.dtype) -> dict[str, object]:
    return {
        "ELEMENT": _cuda.ELEMENTS[dtype],
        "ITEMS": config.items,
        "LEVELS": _MOST_LEVELS if config.widths else 1,
        "UNUSED_BITS": _UNUSED_BITS[dtype],
        "MOST_THREADS": 1024,
        "RESIDENT": 1,
        "SORT_FEW": config.few,
        "EARLY": int(config.early),
    }


def maxima_defines(dtype: torch.dtype, early: bool = False) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], "THREADS": _MAXIMA_THREADS, "VECTORS": _MAXIMA_VECTORS, "EARLY": int(early)}


@functools.lru_cache(maxsize=1024)
def _kernel(config: Config, dtype: torch.dtype, device: int) -> Kernel:
    return _cuda.load(SOURCE, "topk_radix", device, **defines(config, dtype))


def _maxima(x: torch.Tensor, rows: int, level: _Level, width: int, shift: int, early: bool) -> torch.Tensor:
    maxima = x.new_empty(rows * width)
    kernel = _cuda.load(MAXIMA_SOURCE, "topk_maxima", x.get_device(), **maxima_defines(x.dtype, early))
    blocks = -(-(width << shift) * x.itemsize // (_MAXIMA_THREADS * _MAXIMA_VECTORS * VECTOR_BYTES))
    sizes = c_longlong(level.stride), c_uint(level.cols), c_uint(width), c_uint(shift), c_uint(blocks)
    kernel.launch(rows * blocks, _MAXIMA_THREADS, x, maxima, *sizes)
    return maxima


def launch(x: torch.Tensor, k: int, by_segments=None, config=None) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = results(x, k)
    x, rows, cols, stride = as_rows(x)
    by_segments = cols > _MOST_HELD if by_segments is None else by_segments
    config = config or choose(cols, k, x.itemsize, by_segments, rows <= 132)
    tensors, levels = [x], [_Level(x.data_ptr(), stride, cols)]
    for width in config.widths:
        tensors.append(_maxima(tensors[-1], rows, levels[-1], width, config.shift, config.early))
        levels.append(_Level(tensors[-1].data_ptr(), width, width))
    _kernel(config, x.dtype, x.get_device()).launch(
        rows,
        config.threads,
        (_Level * (_MOST_LEVELS if by_segments else 1))(*levels),
        values,
        indices,
        c_int(len(config.widths)),
        c_uint(config.shift),
        c_uint(k),
        c_uint(config.room),
        c_bool(by_segments or is_aligned(x, cols, stride)),
        shared=16 * (config.threads + 1) + 16 * config.room + 4 * k,
        early=config.early,
    )
    return values, indices

"""Launching radix.cu, after maxima.cu if the rows are too long for a block."""

import ctypes
import functools
from ctypes import c_bool, c_longlong, c_uint
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import VECTOR_BYTES
from kernelgate.kernels._topk.cases import BLOCK_COLS
from kernelgate.kernels._topk.rows import as_rows, is_aligned, results

SOURCE = Path(__file__).with_suffix(".cu")
MAXIMA_SOURCE = SOURCE.with_name("maxima.cu")

_MOST_LEVELS = 6  # segments of 16 bring 2^31 columns within a block in five steps
_LEVEL_COST = 4096  # a level's launch and barriers take about as long as this many elements do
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
    shared_bytes: int


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _widths(cols: int, segment: int, per_vector: int) -> tuple[int, ...]:
    """A row may start anywhere in its first vector, and a row of maxima is whole vectors."""
    if cols <= BLOCK_COLS:
        return ()
    width = _round_up(-(-(cols + per_vector - 1) // segment), per_vector)
    return width, *_widths(width, segment, per_vector)


def _segment(cols: int, k: int, per_vector: int) -> int:
    """Longer segments have fewer maxima to write and read, but more is read again for each of the k."""

    def cost(segment: int) -> int:
        widths = _widths(cols, segment, per_vector)
        return sum(widths) + len(widths) * (k * segment + _LEVEL_COST)

    sizes = [per_vector * lanes for lanes in (1, 2, 4, 8, 16, 32)]
    return min((size for size in sizes if k * size <= BLOCK_COLS), key=cost)


def choose(cols: int, k: int, itemsize: int) -> Config:
    if cols > BLOCK_COLS:
        segment = _segment(cols, k, VECTOR_BYTES // itemsize)
        widths = _widths(cols, segment, VECTOR_BYTES // itemsize)
        held, items = max(widths[-1], k * segment), 16  # with their indices, 32 would spill
    else:
        # Each warp pays for a bound and for barriers, so few are best; unless a thread would sort over four of the k.
        segment, widths, held, items = 1, (), cols, 32 if cols >= max(1024, 8 * k) else 8
    threads = _round_up(-(-held // items), 32)
    # Sorting that many spare candidates costs about what another pass of radix selection does.
    room = _round_up(k + max(64, held // 32), 32)
    bins, candidates, segments = 16 * (threads + 1), 2 * 8 * room, 4 * k
    return Config(widths, segment.bit_length() - 1, threads, items, room, bins + candidates + segments)


def defines(config: Config, dtype: torch.dtype) -> dict[str, object]:
    return {
        "ELEMENT": _cuda.ELEMENTS[dtype],
        "ITEMS": config.items,
        "LEVELS": _MOST_LEVELS if config.widths else 1,
        "UNUSED_BITS": _UNUSED_BITS[dtype],
    }


def maxima_defines(dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], "THREADS": _MAXIMA_THREADS, "VECTORS": _MAXIMA_VECTORS}


@functools.lru_cache(maxsize=1024)
def _plan(cols: int, k: int, dtype: torch.dtype, device: int) -> tuple[Config, Kernel]:
    config = choose(cols, k, dtype.itemsize)
    return config, _cuda.load(SOURCE, "topk_radix", device, **defines(config, dtype))


def _maxima(x: torch.Tensor, rows: int, level: _Level, width: int, shift: int) -> torch.Tensor:
    maxima = x.new_empty(rows * width)
    kernel = _cuda.load(MAXIMA_SOURCE, "topk_maxima", x.get_device(), **maxima_defines(x.dtype))
    blocks = -(-(width << shift) * x.itemsize // (_MAXIMA_THREADS * _MAXIMA_VECTORS * VECTOR_BYTES))
    sizes = c_longlong(level.stride), c_uint(level.cols), c_uint(width), c_uint(shift), c_uint(blocks)
    kernel.launch(rows * blocks, _MAXIMA_THREADS, x, maxima, *sizes)
    return maxima


def launch(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = results(x, k)
    x, rows, cols, stride = as_rows(x)
    config, kernel = _plan(cols, k, x.dtype, x.get_device())
    tensors, levels = [x], [_Level(x.data_ptr(), stride, cols)]
    for width in config.widths:
        tensors.append(_maxima(tensors[-1], rows, levels[-1], width, config.shift))
        levels.append(_Level(tensors[-1].data_ptr(), width, width))
    table = (_Level * _MOST_LEVELS)(*levels) if config.widths else levels[0]
    sizes = c_uint(len(config.widths)), c_uint(config.shift), c_uint(k), c_uint(config.room)
    by_vectors = c_bool(bool(config.widths) or is_aligned(x, cols, stride))
    kernel.launch(rows, config.threads, table, values, indices, *sizes, by_vectors, shared=config.shared_bytes)
    return values, indices

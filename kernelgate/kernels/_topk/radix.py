"""Launching radix.cu, after maxima.cu if the rows are too long for a block."""

import functools
import struct
from collections.abc import Callable
from ctypes import c_bool, c_longlong, c_uint
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, VECTOR_BYTES, allocator
from kernelgate.kernels._topk.cases import BLOCK_COLS
from kernelgate.kernels._topk.rows import Launch, Rows

SOURCE = Path(__file__).with_suffix(".cu")
MAXIMA_SOURCE = SOURCE.with_name("maxima.cu")

_MOST_LEVELS = 6  # segments of 16 bring 2^31 columns within a block in five steps
_LEVEL_COST = 4096  # a level's launch and barriers take about as long as this many elements do
_MAXIMA_THREADS, _MAXIMA_VECTORS = 256, 4
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # of the mantissa, once widened to fp32
_LEVEL = "PqI0Q"  # its address, stride and width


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


def _maxima(rows: Rows, stride: int, cols: int, width: int, shift: int) -> Callable[[torch.Tensor], torch.Tensor]:
    kernel = _cuda.load(MAXIMA_SOURCE, "topk_maxima", rows.device, **maxima_defines(rows.dtype))
    blocks = -(-(width << shift) * rows.dtype.itemsize // (_MAXIMA_THREADS * _MAXIMA_VECTORS * VECTOR_BYTES))
    sizes = c_longlong(stride), c_uint(cols), c_uint(width), c_uint(shift), c_uint(blocks)
    run = kernel.bound(rows.number * blocks, _MAXIMA_THREADS, *"PP", *sizes)
    new = allocator(rows.device, (rows.number * width,), rows.dtype)

    def launch(x: torch.Tensor) -> torch.Tensor:
        maxima = new()
        run(x.data_ptr(), maxima.data_ptr())
        return maxima

    return launch


@functools.lru_cache(maxsize=PLANS)
def planned(rows: Rows, k: int) -> Launch:
    config = choose(rows.cols, k, rows.dtype.itemsize)
    kernel = _cuda.load(SOURCE, "topk_radix", rows.device, **defines(config, rows.dtype))
    levels = [(rows.stride, rows.cols), *((width, width) for width in config.widths)]
    steps = [_maxima(rows, *level, width, config.shift) for level, width in zip(levels, config.widths, strict=False)]
    spare = _MOST_LEVELS - len(levels) if steps else 0
    table = _LEVEL * len(levels) + f"{spare * struct.calcsize(_LEVEL)}x"
    sizes = c_uint(len(steps)), c_uint(config.shift), c_uint(k), c_uint(config.room)
    by_vectors = c_bool(bool(steps) or rows.in_vectors)
    run = kernel.bound(rows.number, config.threads, table, *"PP", *sizes, by_vectors, shared=config.shared_bytes)
    new_values, new_indices = rows.allocators(k)

    def launch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices, tensors, fields = new_values(), new_indices(), [x], [x.data_ptr(), *levels[0]]
        for step in steps:
            tensors.append(step(tensors[-1]))
            fields += tensors[-1].data_ptr(), *levels[len(tensors) - 1]
        run(*fields, values.data_ptr(), indices.data_ptr())
        return values, indices

    return launch

"""Launching warp.cu."""

import functools
from ctypes import c_bool, c_longlong, c_uint
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, VECTOR_BYTES, can_start_early
from kernelgate.kernels._topk.rows import Launch, Rows

SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128


class Config(NamedTuple):
    lanes: int  # that hold a row
    items: int  # in each lane


def choose(cols: int, k: int) -> Config:
    """Few lanes, so that a warp's shuffles serve several rows; but twice k, or their maxima give a loose bound."""
    lanes = next((count for count in (4, 8, 16) if count >= 2 * k and 16 * count >= cols), 32)
    return Config(lanes, 16 if cols <= 16 * lanes else 32)


def defines(config: Config, dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], "LANES": config.lanes, "ITEMS": config.items}


@functools.lru_cache(maxsize=PLANS)
def planned(rows: Rows, k: int) -> Launch:
    config = choose(rows.cols, k)
    kernel = _cuda.load(SOURCE, "topk_warp", rows.device, **defines(config, rows.dtype))
    # Vectors would put a very short row in too few lanes to give a bound.
    by_vectors = c_bool(rows.in_vectors and rows.cols * rows.dtype.itemsize >= 2 * k * VECTOR_BYTES)
    sizes = c_longlong(rows.number), c_longlong(rows.stride), c_uint(rows.cols), c_uint(k)
    blocks = -(-rows.number // (_THREADS // config.lanes))
    run = kernel.bound(blocks, _THREADS, *"PPP", *sizes, by_vectors, early=can_start_early(rows.device))
    new_values, new_indices = rows.allocators(k)

    def launch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = new_values(), new_indices()
        run(x.data_ptr(), values.data_ptr(), indices.data_ptr())
        return values, indices

    return launch

"""Launching warp.cu."""

import functools
from ctypes import c_bool, c_longlong, c_uint
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import VECTOR_BYTES
from kernelgate.kernels._topk.rows import as_rows, is_aligned, results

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


@functools.lru_cache(maxsize=1024)
def _plan(cols: int, k: int, dtype: torch.dtype, device: int) -> tuple[Kernel, int, bool]:
    config = choose(cols, k)
    kernel = _cuda.load(SOURCE, "topk_warp", device, **defines(config, dtype))
    # Vectors would put a very short row in too few lanes to give a bound.
    return kernel, _THREADS // config.lanes, cols * dtype.itemsize >= 2 * k * VECTOR_BYTES


def launch(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = results(x, k)
    x, rows, cols, stride = as_rows(x)
    kernel, rows_in_block, fills_lanes = _plan(cols, k, x.dtype, x.get_device())
    by_vectors = c_bool(fills_lanes and is_aligned(x, cols, stride))
    sizes = c_longlong(rows), c_longlong(stride), c_uint(cols), c_uint(k)
    kernel.launch(-(-rows // rows_in_block), _THREADS, x, values, indices, *sizes, by_vectors)
    return values, indices

"""Launching cluster.cu."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda

SOURCE = Path(__file__).with_suffix(".cu")
_VECTOR_BYTES, _LINE_BYTES = 16, 128
_MOST_VECTORS = 16  # 64 registers of data
_WORKING_REGISTERS = {False: 16, True: 28}  # what a thread needs besides, without spilling; more if rows are ragged
_REGISTERS, _RESIDENT_THREADS = 65536, 1536  # on an SM; the thread limit is the lowest of any GPU with clusters


class Config(NamedTuple):
    blocks: int  # in a cluster, which takes one row
    threads: int
    vectors: int  # held by each thread
    ragged: bool
    resident: int  # blocks on an SM, which caps their registers


@functools.lru_cache(maxsize=1024)
def choose(cols: int, itemsize: int) -> Config:
    """Small blocks that hold much: an SM then has several rows in hand at different stages, so memory never idles."""
    ragged = cols * itemsize % _LINE_BYTES != 0
    vectors = -(-(cols * itemsize + ragged * _LINE_BYTES) // _VECTOR_BYTES)
    most = _MOST_VECTORS + ragged  # so that a row's few spare bytes don't double the block
    blocks = next((size for size in (2, 4) if vectors <= size * 128 * most), 8)
    threads = next((count for count in (128, 256) if vectors <= blocks * count * most), 512)
    each = -(-vectors // (blocks * threads))
    resident = _REGISTERS // (threads * (4 * each + _WORKING_REGISTERS[ragged]))
    return Config(blocks, threads, each, ragged, max(1, min(resident, _RESIDENT_THREADS // threads)))


def defines(config: Config, dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], **{name.upper(): int(value) for name, value in config._asdict().items()}}


@functools.cache
def _kernel(config: Config, dtype: torch.dtype, device: int) -> Kernel:
    return _cuda.load(SOURCE, "softmax_cluster", device, **defines(config, dtype))


def launch(x: torch.Tensor, config: Config | None = None) -> torch.Tensor:
    cols = x.shape[-1]
    config = config or choose(cols, x.itemsize)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    kernel = _kernel(config, x.dtype, x.get_device())
    kernel.launch(x.numel() // cols * config.blocks, config.threads, x, out, ctypes.c_int(cols), cluster=config.blocks)
    return out

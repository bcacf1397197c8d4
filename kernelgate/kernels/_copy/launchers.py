"""Launching the copies."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver

from kernelgate.cuda.kernel import call
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, VECTOR_BYTES, allocator, need_context, on_device

FOLDER = Path(__file__).parent
_ITEMS = {2: "Half", 4: "u32", VECTOR_BYTES: "uint4"}


class Plan(NamedTuple):
    kernel: str
    threads: int
    each: int  # items for each thread
    item_bytes: int = VECTOR_BYTES
    stages: int = 1

    def defines(self) -> dict[str, object]:
        return {"THREADS": self.threads, "EACH": self.each, "ITEM": _ITEMS[self.item_bytes], "STAGES": self.stages}


# Small blocks: the GPU then works its way through memory on a narrow front, which keeps few DRAM pages open.
_PLANS = {
    "vector": Plan("direct", 128, 1),
    "unrolled": Plan("direct", 128, 2),
    "cp_async": Plan("pipelined", 128, 4, stages=3),
    "bulk": Plan("bulk", 32, 4),
    "shifted": Plan("shifted", 128, 1),
    "persisting": Plan("persisting", 128, 1),
}


def choose(variant: str, itemsize: int) -> Plan:
    return Plan("direct", 256, 1, itemsize) if variant == "scalar" else _PLANS[variant]


def launch(x: torch.Tensor, variant: str) -> torch.Tensor:
    x = x.contiguous()
    return prepare(x, variant)(x)


def prepare(x: torch.Tensor, variant: str) -> Callable[..., torch.Tensor]:
    """`launch` for contiguous tensors like this one, with the op's signature."""
    if x.data_ptr() % VECTOR_BYTES and variant != "scalar":
        variant = "shifted"
    return _planned(variant, x.shape, x.dtype, x.get_device())


def set_aside(x: torch.Tensor) -> int:
    """The bytes of L2 that may persist. Marking more would only make the marked lines evict each other."""
    with on_device(x):
        need_context(x)
        return int(call(driver.cuCtxGetLimit, driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE))


@functools.lru_cache(maxsize=PLANS)
def _planned(variant: str, shape: torch.Size, dtype: torch.dtype, device: int) -> Callable[..., torch.Tensor]:
    plan, size, persists = choose(variant, dtype.itemsize), shape.numel() * dtype.itemsize, variant == "persisting"
    kernel = _cuda.load(FOLDER / f"{plan.kernel}.cu", f"copy_{plan.kernel}", device, **plan.defines())
    blocks = -(-size // (plan.threads * plan.each * plan.item_bytes))
    run = kernel.bound(blocks, plan.threads, *"PP", ctypes.c_int64(size // 2), *["q"] * persists)
    new = allocator(device, shape, dtype)

    def copy(x: torch.Tensor, *, reused: bool = False) -> torch.Tensor:
        out = new()
        if persists:
            run(x.data_ptr(), out.data_ptr(), set_aside(x) // VECTOR_BYTES)
        else:
            run(x.data_ptr(), out.data_ptr())
        return out

    return copy

"""Launching the copies."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver

from kernelgate.cuda.kernel import Kernel, call
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import VECTOR_BYTES, need_context, on_device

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
    if x.data_ptr() % VECTOR_BYTES and variant != "scalar":
        variant = "shifted"
    kernel, threads, per_block = _prepared(variant, x.itemsize, x.get_device())
    out, size = x.new_empty(x.shape), x.nbytes
    kept = [ctypes.c_int64(set_aside(x) // VECTOR_BYTES)] if variant == "persisting" else []
    kernel.launch(-(-size // per_block), threads, x, out, ctypes.c_int64(size // 2), *kept)
    return out


def set_aside(x: torch.Tensor) -> int:
    """The bytes of L2 that may persist. Marking more would only make the marked lines evict each other."""
    with on_device(x):
        need_context(x)
        return int(call(driver.cuCtxGetLimit, driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE))


@functools.cache
def _prepared(variant: str, itemsize: int, device: int) -> tuple[Kernel, int, int]:
    plan = choose(variant, itemsize)
    kernel = _cuda.load(FOLDER / f"{plan.kernel}.cu", f"copy_{plan.kernel}", device, **plan.defines())
    return kernel, plan.threads, plan.threads * plan.each * plan.item_bytes

"""Launching plain.cu and groups.cu."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, aligned, allocator
from kernelgate.kernels._sum import plans

PLAIN, GROUPS = Path(__file__).with_name("plain.cu"), Path(__file__).with_name("groups.cu")
_JOB = "3P2QI"  # as in share.cuh


def defines(dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], **plans.DEFINES}


@functools.lru_cache(maxsize=PLANS)
def planned(variant: str, shape: torch.Size, whole: bool, dtype: torch.dtype, device: int) -> Callable[..., Tensor]:
    """`launch` for one shape, with the op's signature."""
    rows, cols = (1, shape.numel()) if whole else (shape[:-1].numel(), shape[-1])
    source, row_bytes = PLAIN if variant in ("plain", "staged") else GROUPS, cols * dtype.itemsize
    name = plans.kernel_name(variant, rows, row_bytes)
    kernel = _cuda.load(source, f"sum_{name}", device, **defines(dtype))
    plan = plans.plan(name, rows, row_bytes, kernel.blocks_at_once(plans.THREADS))
    launches = [kernel.bound(plan.blocks, plan.threads, _JOB, cluster=plan.cluster, cooperative=plan.cooperative)]
    if plan.finish:
        launches.append(_cuda.load(source, f"finish_{name}", device, **defines(dtype)).bound(rows, plan.threads, _JOB))
    new_out, pieces = allocator(device, () if whole else shape[:-1], dtype), plan.pieces
    new_partials = None if pieces == 1 or plan.cluster else allocator(device, (plan.blocks,), torch.float32)

    def add_up(x: Tensor, dim: object = None) -> Tensor:
        out = new_out()
        partials = new_partials() if new_partials else out
        for run in launches:
            run(x.data_ptr(), out.data_ptr(), partials.data_ptr(), rows, cols, pieces)
        return out

    return add_up


def launch(x: Tensor, whole: bool, variant: str) -> Tensor:
    x = aligned(x.contiguous()) if variant == "staged" else x.contiguous()
    return planned(variant, x.shape, whole, x.dtype, x.get_device())(x)

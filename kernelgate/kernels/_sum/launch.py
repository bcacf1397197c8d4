"""Launching plain.cu and groups.cu."""

import ctypes
import functools
from pathlib import Path

import torch

from kernelgate.cuda.kernel import Arguments, Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import aligned
from kernelgate.kernels._sum import plans, shapes

PLAIN, GROUPS = Path(__file__).with_name("plain.cu"), Path(__file__).with_name("groups.cu")


class _Job(ctypes.Structure):
    """As in share.cuh."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("x", "out", "partials", "rows", "cols")),
        ("pieces", ctypes.c_uint32),
    )


def defines(dtype: torch.dtype) -> dict[str, object]:
    return {"ELEMENT": _cuda.ELEMENTS[dtype], **plans.DEFINES}


@functools.lru_cache(maxsize=1024)
def _prepare(
    variant: str, rows: int, cols: int, dtype: torch.dtype, device: int
) -> tuple[plans.Plan, Kernel, Kernel | None]:
    source, row_bytes = PLAIN if variant in ("plain", "staged") else GROUPS, cols * dtype.itemsize
    name = plans.kernel_name(variant, rows, row_bytes)
    kernel = _cuda.load(source, f"sum_{name}", device, **defines(dtype))
    plan = plans.plan(name, rows, row_bytes, kernel.blocks_at_once(plans.THREADS))
    finish = _cuda.load(source, f"finish_{name}", device, **defines(dtype)) if plan.finish else None
    return plan, kernel, finish


def launch(x: torch.Tensor, whole: bool, variant: str) -> torch.Tensor:
    x = aligned(x.contiguous()) if variant == "staged" else x.contiguous()
    rows, cols = shapes.rows_and_cols(x, whole)
    plan, kernel, finish = _prepare(variant, rows, cols, x.dtype, x.get_device())
    out = x.new_empty(() if whole else x.shape[:-1])
    partials = out if plan.pieces == 1 or plan.cluster else x.new_empty(plan.blocks, dtype=torch.float32)
    job = Arguments(_Job(x.data_ptr(), out.data_ptr(), partials.data_ptr(), rows, cols, plan.pieces))
    kernel.launch(plan.blocks, plan.threads, job, cluster=plan.cluster, cooperative=plan.cooperative)
    if finish:
        finish.launch(rows, plan.threads, job)
    return out

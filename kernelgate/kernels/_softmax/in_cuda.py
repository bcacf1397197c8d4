"""Launching the kernels in CUDA C++, forward and backward."""

import ctypes
import functools
from pathlib import Path

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._softmax.plan import Plan, choose

_Tensors = ctypes.c_void_p * 3
_PASSES = ctypes.c_int(0), ctypes.c_int(1)


def recipe(plan: Plan, dtype: torch.dtype, backward: bool) -> tuple[Path, str, dict[str, object]]:
    """The source file, the kernel's name and what to define."""
    name = f"softmax_{plan.source}_backward" if backward else f"softmax_{plan.source}"
    numbers = {key: int(value) for key, value in plan.defines.items()}
    defines = {"KERNEL": name, "ELEMENT": _cuda.ELEMENTS[dtype], "BACKWARD": int(backward), **numbers}
    return Path(__file__).with_name(f"{plan.source}.cu"), name, defines


@functools.lru_cache(maxsize=1024)
def _prepared(
    variant: str, cols: int, dtype: torch.dtype, backward: bool, device: int
) -> tuple[Plan, Kernel, tuple[object, ...]]:
    plan = choose(variant, cols, dtype.itemsize, backward)
    source, name, defines = recipe(plan, dtype, backward)
    kernel = _cuda.load(source, name, device, **defines)
    if variant == "cluster_16":
        kernel.allow_large_clusters()
    width = ctypes.c_longlong(cols) if plan.source == "two_pass" else ctypes.c_int(cols)
    return plan, kernel, (width, *map(ctypes.c_int, plan.numbers))


def launch(variant: str, x: torch.Tensor, dy: torch.Tensor | None = None) -> torch.Tensor:
    """The softmax of `x`; or with `dy`, the gradient of a softmax that gave `x`. Both are contiguous and aligned."""
    cols = x.shape[-1]
    rows = x.numel() // cols
    plan, kernel, numbers = _prepared(variant, cols, x.dtype, dy is not None, x.get_device())
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    tensors = _Tensors(x.data_ptr(), 0 if dy is None else dy.data_ptr(), out.data_ptr())
    blocks = -(-rows // plan.rows) * plan.blocks
    if plan.source == "two_pass":
        summaries = x.new_empty(2 * blocks, dtype=torch.float32)
        for which in _PASSES:
            kernel.launch(blocks, plan.threads, tensors, summaries, *numbers, which)
    else:
        cluster = plan.blocks if plan.source == "cluster" else 0
        count = ctypes.c_longlong(rows)
        kernel.launch(blocks, plan.threads, tensors, count, *numbers, cluster=cluster, shared=plan.shared)
    return out

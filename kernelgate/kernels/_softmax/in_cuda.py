"""Launching the kernels in CUDA C++, forward and backward."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, allocator, can_start_early
from kernelgate.kernels._softmax.plan import Plan, choose


def recipe(plan: Plan, dtype: torch.dtype, backward: bool) -> tuple[Path, str, dict[str, object]]:
    """The source file, the kernel's name and what to define."""
    name = f"softmax_{plan.source}_backward" if backward else f"softmax_{plan.source}"
    numbers = {key: int(value) for key, value in plan.defines.items()}
    defines = {"KERNEL": name, "ELEMENT": _cuda.ELEMENTS[dtype], "BACKWARD": int(backward), **numbers}
    return Path(__file__).with_name(f"{plan.source}.cu"), name, defines


@functools.lru_cache(maxsize=PLANS)
def planned(
    variant: str, shape: torch.Size, dtype: torch.dtype, backward: bool, device: int
) -> Callable[[int, int], torch.Tensor]:
    """`launch` for one shape. It takes the addresses of x and dy."""
    cols, rows = shape[-1], shape[:-1].numel()
    plan = choose(variant, cols, dtype.itemsize, backward)
    source, name, defines = recipe(plan, dtype, backward)
    kernel = _cuda.load(source, name, device, **defines)
    if variant == "cluster_16":
        kernel.allow_large_clusters()
    blocks, numbers = -(-rows // plan.rows) * plan.blocks, list(map(ctypes.c_int, plan.numbers))
    new = allocator(device, shape, dtype)
    if plan.source == "two_pass":
        new_summaries = allocator(device, (2 * blocks,), torch.float32)
        one_pass = kernel.bound(blocks, plan.threads, "3P", "P", ctypes.c_longlong(cols), *numbers, "i")

        def run(*tensors: int) -> None:
            summaries = new_summaries()
            one_pass(*tensors, summaries.data_ptr(), 0)
            one_pass(*tensors, summaries.data_ptr(), 1)

    else:
        run = kernel.bound(
            blocks,
            plan.threads,
            *("3P", ctypes.c_longlong(rows), ctypes.c_int(cols), *numbers),
            cluster=plan.blocks if plan.source == "cluster" else 0,
            shared=plan.shared,
            early=plan.source in ("warp", "narrow") and can_start_early(device),
        )

    def launch(x: int, dy: int) -> torch.Tensor:
        out = new()
        run(x, dy, out.data_ptr())
        return out

    return launch


def launch(variant: str, x: torch.Tensor, dy: torch.Tensor | None = None) -> torch.Tensor:
    """The softmax of `x`; or with `dy`, the gradient of a softmax that gave `x`. Both are contiguous and aligned."""
    run = planned(variant, x.shape, x.dtype, dy is not None, x.get_device())
    return run(x.data_ptr(), 0 if dy is None else dy.data_ptr())

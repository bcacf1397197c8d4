"""Launching the transposes."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelgate.cuda import tensor_map
from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, VECTOR_BYTES, allocator, need_context, on_device
from kernelgate.kernels._transpose import plans
from kernelgate.kernels._transpose.shapes import SIDE_BYTES

FOLDER = Path(__file__).parent
_ANY_ADDRESS = ("scalar", "shifted", "fitted")
_UNSIGNED = {2: 1, 4: 2}  # CU_TENSOR_MAP_DATA_TYPE_UINT16 and UINT32
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CU_TENSOR_MAP_SWIZZLE_*
_PROMOTE_128B = 2


def launch(x: torch.Tensor, variant: str) -> torch.Tensor:
    x = x.contiguous()
    if x.data_ptr() % VECTOR_BYTES and variant not in _ANY_ADDRESS:
        variant = "scalar"  # the one that needs no feature
    return planned(variant, x.shape, x.dtype, x.get_device())(x)


@functools.lru_cache(maxsize=PLANS)
def planned(variant: str, shape: torch.Size, dtype: torch.dtype, device: int) -> Callable[..., torch.Tensor]:
    """`launch` for contiguous tensors of one shape, which are aligned if the variant needs that."""
    *batch, rows, cols = shape
    plan = plans.plan(variant, shape[:-2].numel(), rows, cols, dtype.itemsize)
    kernel = _cuda.load(FOLDER / f"{plan.kernel}.cu", f"transpose_{plan.kernel}", device, **plan.defines)
    arguments = [(ctypes.c_char * len(packed)).from_buffer_copy(packed) for packed in plan.arguments]
    run = (
        None if plan.kernel == "tma" else kernel.bound(plan.blocks, plan.threads, *"PP", *arguments, shared=plan.shared)
    )
    new = allocator(device, (*batch, cols, rows), dtype)

    def turn(x: torch.Tensor) -> torch.Tensor:
        out = new()
        if run:
            run(x.data_ptr(), out.data_ptr())
        else:
            maps = _maps(x, out, plan.defines["SWIZZLE"])
            kernel.launch(plan.blocks, plan.threads, *maps, *arguments, shared=plan.shared)
        return out

    return turn


def _maps(x: torch.Tensor, out: torch.Tensor, swizzle: int) -> tuple[Any, Any]:
    count, itemsize = x.numel(), x.itemsize
    with on_device(x):
        need_context(x)
        return (
            _map(x.data_ptr(), count, x.shape[-1], itemsize, swizzle),
            _map(out.data_ptr(), count, x.shape[-2], itemsize, swizzle),
        )


@functools.lru_cache(maxsize=1024)
def _map(address: int, count: int, cols: int, itemsize: int, swizzle: int) -> Any:
    shape, box = (count // cols, cols), (SIDE_BYTES // itemsize, swizzle // itemsize)
    kind, mode = _UNSIGNED[itemsize], _SWIZZLES[swizzle]
    return tensor_map.encode(address, kind, shape, [cols * itemsize], box, mode, _PROMOTE_128B)

"""Loading the layers' kernels, and binding a launch to one shape."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernelgate.kernels._launch import aligned, can_start_early

if TYPE_CHECKING:
    from kernelgate.cuda.kernel import Kernel


def load(source: Path, name: str, device: int, **defines: int | torch.dtype) -> "Kernel":
    from kernelgate.kernels import _cuda  # on first use, so that the baselines work without cuda-bindings

    named = {key: int(value) if isinstance(value, int) else _cuda.ELEMENTS[value] for key, value in defines.items()}
    return _cuda.load(source, name, device, **named)


def bind(
    kernel: "Kernel", device: int, blocks: int, threads: int, call: str, shape: Sequence[int]
) -> Callable[..., None]:
    """For a kernel that takes two structs: one that each call fills, in the struct format `call`, and a fixed one."""
    return kernel.bound(blocks, threads, call, (ctypes.c_uint32 * len(shape))(*shape), early=can_start_early(device))


def packed(*tensors: torch.Tensor | None) -> list[Any]:
    """Contiguous and aligned, as any plan can take them."""
    return [None if tensor is None else aligned(tensor.contiguous()) for tensor in tensors]

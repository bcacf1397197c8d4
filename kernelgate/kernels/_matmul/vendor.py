"""The product by PyTorch alone, which on a GPU is cuBLAS."""

import torch

from kernelgate.flags.lookup import refused
from kernelgate.kernels._matmul.operands import FP8, HALVES, by_columns, by_rows


def product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if a.dtype == b.dtype == dtype and (out is None or not torch.compiler.is_compiling()):
        return torch.mm(a, b) if out is None else torch.mm(a, b, out=out)
    result = _widened(a, b, dtype)
    return result.to(dtype) if out is None else out.copy_(result)


def _widened(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """At least as exact as `dtype`."""
    plain = a.is_cuda and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
    if a.dtype in FP8:
        if plain and _suit_scaled_mm(a, b):
            one = a.new_ones((), dtype=torch.float32)
            return torch._scaled_mm(a, b, one, one, out_dtype=dtype)
        a, b = a.bfloat16(), b.bfloat16()  # which holds every FP8 value
    if a.dtype == dtype:
        return torch.mm(a, b)
    if plain and a.dtype in HALVES and a.dtype == b.dtype and not torch.compiler.is_compiling():
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a.float(), b.float())


def _suit_scaled_mm(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        by_rows(a)
        and by_columns(b)
        and a.numel() > 0
        and b.numel() > 0
        and b.shape[0] % 16 == 0
        and b.shape[1] % 16 == 0
        and not a.dtype == b.dtype == torch.float8_e5m2
        and (torch.compiler.is_compiling() or (a.data_ptr() | b.data_ptr()) % 16 == 0)
        and not refused("torch.fp8_matmul", a.device)
    )

"""Quantising to FP4 and FP6 and back: the two ops, their buckets and cases, and their variants."""

import torch

import kernelgate
from kernelgate.kernels._quantize import plain
from kernelgate.kernels._quantize.formats import FORMATS, Quantized, cannot_dequantize, cannot_quantize
from kernelgate.kernels._quantize.plain import nvfp4_tensor_scale

__all__ = ["Quantized", "dequantize", "nvfp4_tensor_scale", "quantize"]


@kernelgate.op(
    cases=[{"format": format} for format in FORMATS],
    inputs=lambda device, format: (torch.randn(4096, 4096, device=device, dtype=torch.bfloat16), format),
)
def quantize(x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None) -> Quantized:
    """x in a block-scaled format, with blocks along its last dimension. No gradient passes through."""
    if (error := cannot_quantize(x, format, tensor_scale)) is not None:
        raise error
    return plain.quantize(x, format, tensor_scale)


@kernelgate.op(
    cases=[{"format": format} for format in FORMATS],
    inputs=lambda device, format: (plain.quantize(torch.randn(4096, 4096, device=device), format, None),),
)
def dequantize(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """The tensor that q stands for."""
    if (error := cannot_dequantize(q, dtype)) is not None:
        raise error
    return plain.dequantize(q, dtype)

"""What makes a call valid, and what is done to its operands before any product."""

from collections.abc import Callable

import torch

from kernelgate.kernels._launch import autocasting, needs_grad
from kernelgate.kernels._quantize import Quantized, dequantize, nvfp4_tensor_scale, quantize
from kernelgate.kernels._quantize.formats import DTYPES, FORMATS, cannot_dequantize

Bias = torch.Tensor | None
Product = Callable[..., torch.Tensor]  # with the op's signature, for contiguous, aligned tensors


def cannot_multiply(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> Exception | None:
    """Returned and not raised, so that a variant can decline the call and leave the error to the baseline."""
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES:
        kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        return TypeError(f"x must be a bfloat16, float16 or float32 tensor, not {kind}")
    if not isinstance(weight, Quantized):
        return TypeError(f"the weight must be a Quantized, as quantize() returns, not a {type(weight).__name__}")
    if (error := cannot_dequantize(weight, x.dtype)) is not None:
        return error
    if weight.data.ndim != 2:
        return ValueError(f"the weight must be a matrix, not of shape {list(weight.shape)}")
    if x.ndim == 0 or x.shape[-1] != weight.cols:
        return ValueError(f"the weight takes {weight.cols} input features, and x has shape {list(x.shape)}")
    if x.device != weight.data.device:
        return ValueError(f"x is on {x.device}, and the weight on {weight.data.device}")
    if bias is None:
        return None
    if not isinstance(bias, torch.Tensor) or bias.dtype != x.dtype:
        kind = bias.dtype if isinstance(bias, torch.Tensor) else type(bias).__name__
        return TypeError(f"x is {x.dtype}, and the bias {kind}")
    if bias.shape != weight.data.shape[:1]:
        return ValueError(f"the weight has {len(weight.data)} output features, and the bias shape {list(bias.shape)}")
    if bias.device != x.device:
        return ValueError(f"x is on {x.device}, and the bias on {bias.device}")
    return None


def decoding_defines(format: str, dtype: torch.dtype, hardware: bool) -> dict[str, object]:
    """What decode.cuh needs."""
    form = FORMATS[format]
    weights = {"EXPONENT": form.exponent_bits, "MANTISSA": form.mantissa_bits, "BLOCK": form.block}
    return {**weights, "BF16": int(dtype == torch.bfloat16), "HARDWARE": int(hardware)}


def is_autocast(x: object) -> bool:
    return isinstance(x, torch.Tensor) and autocasting(x) and x.dtype in DTYPES


def autocast(x: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), None if bias is None else bias.to(dtype)


def pack(values: torch.Tensor, format: str) -> Quantized:
    values = values.detach()
    return quantize(values, format, nvfp4_tensor_scale(values) if format == "nvfp4" else None)


def rounded(x: torch.Tensor, format: str) -> torch.Tensor:
    """x as the format holds it. Gradients pass straight through."""
    values = dequantize(pack(x, format), x.dtype)
    return values + (x - x.detach()) if needs_grad(x) else values

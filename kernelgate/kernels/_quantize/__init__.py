"""Quantising to FP4 and FP6 and back: the two ops and their variants."""

from collections.abc import Callable

import torch

import kernelgate
from kernelgate.kernels._launch import aligned, is_ready, needs_grad, traceable
from kernelgate.kernels._quantize import cases, plain, torch_cast
from kernelgate.kernels._quantize.formats import FORMATS, Quantized, allocate, cannot_dequantize, cannot_quantize
from kernelgate.kernels._quantize.plain import nvfp4_tensor_scale

__all__ = ["Quantized", "dequantize", "nvfp4_tensor_scale", "quantize"]


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.AWKWARD,
    inputs=cases.to_quantize,
    bucket=lambda x, format="mxfp4", tensor_scale=None: cases.width(format),
    reference=cases.quantized,
    bytes=cases.moved_bytes,
    needs_gpu=True,
)
def quantize(x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None) -> Quantized:
    """x in a block-scaled format, with blocks along its last dimension. No gradient passes through."""
    if (error := cannot_quantize(x, format, tensor_scale)) is not None:
        raise error
    return plain.quantize(x, format, tensor_scale)


@kernelgate.op(
    cases=cases.TIMED_BACK,
    edge_cases=cases.AWKWARD,
    inputs=cases.to_dequantize,
    bucket=lambda q, dtype=torch.bfloat16: cases.width(q.format if isinstance(q, Quantized) else None),
    reference=cases.dequantized,
    tolerance=0,
    bytes=cases.moved_bytes,
    needs_gpu=True,
)
def dequantize(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """The tensor that q stands for."""
    if (error := cannot_dequantize(q, dtype)) is not None:
        raise error
    return plain.dequantize(q, dtype)


# The launchers are imported on first use, so that the ops work where Triton is missing or broken.
def _launch_pack(
    x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None, hardware: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    from kernelgate.kernels._quantize.packing import launch

    return launch(aligned(x.contiguous()), format, tensor_scale, hardware)


def _launch_unpack(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    cols: int,
    tensor_scale: torch.Tensor | None,
    dtype: torch.dtype,
    hardware: bool,
) -> torch.Tensor:
    from kernelgate.kernels._quantize.unpacking import launch

    return launch(aligned(data.contiguous()), scales.contiguous(), format, cols, tensor_scale, dtype, hardware)


_pack = traceable("quantize", _launch_pack, lambda x, format, *_: allocate(x, format))
_cast = traceable("quantize_torch_cast", torch_cast.launch, lambda x, format, _: allocate(x, format))
_unpack = traceable(
    "dequantize",
    _launch_unpack,
    lambda data, scales, format, cols, tensor_scale, dtype, _: data.new_empty((*data.shape[:-1], cols), dtype=dtype),
)


def _can_pack(x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None, widths: tuple[int, ...]) -> bool:
    is_valid = cannot_quantize(x, format, tensor_scale) is None
    return is_valid and x.is_cuda and x.numel() > 0 and FORMATS[format].bits in widths


def _can_unpack(q: Quantized, dtype: torch.dtype, widths: tuple[int, ...]) -> bool:
    is_valid = cannot_dequantize(q, dtype) is None and (q.tensor_scale is None or not needs_grad(q.tensor_scale))
    return is_valid and q.data.is_cuda and q.data.numel() > 0 and FORMATS[q.format].bits in widths


def _register(name: str, requires: list[str], widths: tuple[int, ...], hardware: bool) -> None:
    @quantize.variant(
        name,
        requires=requires,
        accepts=lambda x, format="mxfp4", tensor_scale=None: _can_pack(x, format, tensor_scale, widths),
    )
    def pack(x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None) -> Quantized:
        data, scales = _pack(x, format, tensor_scale, hardware)
        return Quantized(data, scales, format, x.shape[-1], tensor_scale)

    @dequantize.variant(name, requires=requires, accepts=lambda q, dtype=torch.bfloat16: _can_unpack(q, dtype, widths))
    def unpack(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return _unpack(q.data, q.scales, q.format, q.cols, q.tensor_scale, dtype, hardware)

    def prepare_pack(
        x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None
    ) -> Callable[..., Quantized] | None:
        from kernelgate.kernels._quantize.packing import prepare

        return prepare(x, format, hardware) if is_ready(x) else None

    def prepare_unpack(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> Callable[..., torch.Tensor] | None:
        from kernelgate.kernels._quantize.unpacking import prepare

        return prepare(q, dtype, hardware) if is_ready(q.data, q.scales) else None

    quantize.preparers[name], dequantize.preparers[name] = prepare_pack, prepare_unpack


_register("one_pass", ["triton.kernel"], (4, 6), hardware=False)
_register("hardware_fp4", ["triton.kernel", "dtype.fp4"], (4,), hardware=True)
_register("hardware_fp6", ["triton.kernel", "dtype.fp6"], (6,), hardware=True)


@quantize.variant(
    "torch_cast",
    requires=["torch.fp4_cast"],
    accepts=lambda x, format="mxfp4", tensor_scale=None: _can_pack(x, format, tensor_scale, (4,)),
)
def quantize_torch_cast(x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None) -> Quantized:
    data, scales = _cast(x, format, tensor_scale)
    return Quantized(data, scales, format, x.shape[-1], tensor_scale)

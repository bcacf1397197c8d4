"""Each kernel's launch as one traceable call. A kernel is imported on first use, since its toolchain may be missing."""

import functools
from collections.abc import Callable

import torch

from kernelgate.kernels._launch import aligned, traceable
from kernelgate.kernels._linear.operands import Product
from kernelgate.kernels._quantize import Quantized

Launch = Callable[[torch.Tensor, Quantized, torch.Tensor | None], torch.Tensor]


def _launcher(load: Callable[[], Launch]) -> Launch:
    """A launch is given contiguous, aligned tensors."""
    loaded = functools.cache(load)

    def launch(
        x: torch.Tensor,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        tensor_scale: torch.Tensor | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        weight = Quantized(aligned(data.contiguous()), aligned(scales.contiguous()), format, x.shape[-1], tensor_scale)
        return loaded()(aligned(x.contiguous()), weight, None if bias is None else bias.contiguous())

    run = traceable(f"linear_{load.__name__}", launch, lambda x, data, *_: x.new_empty(*x.shape[:-1], data.shape[0]))
    return lambda x, weight, bias: run(x, weight.data, weight.scales, weight.format, weight.tensor_scale, bias)


def prepare(variant: str, x: torch.Tensor, weight: Quantized) -> Product:
    """For the variants in CUDA C++."""
    from kernelgate.kernels._linear import streaming, wgmma

    return wgmma.prepare(x, weight) if variant == "wgmma" else streaming.prepare(x, weight, variant == "streaming_cvt")


@_launcher
def streaming() -> Launch:
    return lambda x, weight, bias: prepare("streaming", x, weight)(x, weight, bias)


@_launcher
def streaming_cvt() -> Launch:
    return lambda x, weight, bias: prepare("streaming_cvt", x, weight)(x, weight, bias)


@_launcher
def wgmma() -> Launch:
    return lambda x, weight, bias: prepare("wgmma", x, weight)(x, weight, bias)


@_launcher
def tiled() -> Launch:
    from kernelgate.kernels._linear.tiled import launch

    return launch


@_launcher
def block_scaled() -> Launch:
    from kernelgate.kernels._linear.block_scaled import launch

    return launch


@_launcher
def scaled_mm() -> Launch:
    from kernelgate.kernels._linear.scaled_mm import launch

    return launch

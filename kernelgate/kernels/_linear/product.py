"""The product with a packed weight: the op, its buckets and cases, and its variants."""

import functools
import itertools
from typing import Any

import torch

import kernelgate
from kernelgate.kernels._launch import is_ready, needs_grad
from kernelgate.kernels._linear import launchers
from kernelgate.kernels._linear.operands import Bias, Product, autocast, cannot_multiply, is_autocast, pack, rounded
from kernelgate.kernels._quantize import Quantized, dequantize, quantize
from kernelgate.kernels._quantize.formats import FORMATS

_DTYPES = (torch.bfloat16, torch.float16)
# A fused kernel decodes the weight again for each group of rows. Past these, decoding it once is cheaper: for groups
# of 16 rows, and for wgmma's of up to 256.
FEW_ROWS, SOME_ROWS = 48, 512
_STREAMED_ROWS = 16  # one group, which `streaming` takes in a single launch


def _is_few(x: torch.Tensor) -> bool:
    return x.numel() <= FEW_ROWS * x.shape[-1]


def _suits_fusing(x: torch.Tensor, weight: Quantized) -> bool:
    """Few rows; enough columns to share among a block's warps; and enough features to share among the SMs."""
    if not _is_few(x) or not 512 <= weight.cols <= 32 * weight.data.shape[0]:
        return False
    return x.numel() // weight.cols <= 16 * (weight.cols // 512)


def _size_class(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> str:
    if cannot_multiply(x, weight, bias) is not None:
        return "invalid"
    if _suits_fusing(x, weight):
        return f"few rows, {FORMATS[weight.format].bits} bits"
    if _is_few(x):
        return "other"
    if quantize_input:
        return f"many rows in {weight.format}"
    is_large = weight.cols >= 512 and weight.data.shape[0] >= 1024
    return "some rows" if is_large and x.numel() <= SOME_ROWS * weight.cols else "other"


def _inputs(
    device: torch.device,
    rows: int,
    features: int,
    cols: int,
    format: str,
    dtype: str,
    bias: bool = True,
    quantize_input: bool = False,
    tensor_scale: bool = True,
    spread: int = 0,
) -> tuple[torch.Tensor, Quantized, Bias, bool]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=getattr(torch, dtype))

    weight = random(features, cols) / 32
    if spread:  # features whose sizes differ by up to 2^spread either way
        weight *= 2.0 ** torch.randint(-spread, spread + 1, (features, 1), device=device)
    packed = pack(weight, format) if tensor_scale else quantize(weight, format)
    return random(rows, cols), packed, random(features) if bias else None, quantize_input


def _cases(shape: tuple[int, int, int], formats: tuple[str, ...], **choices: tuple[Any, ...]) -> list[dict[str, Any]]:
    sizes = dict(zip(("rows", "features", "cols"), shape, strict=True))
    choices = {"format": formats, "dtype": ("bfloat16", "float16"), **choices}
    return [sizes | dict(zip(choices, chosen, strict=True)) for chosen in itertools.product(*choices.values())]


def _bytes(rows: int, features: int, cols: int, format: str, **_: Any) -> int:
    form = FORMATS[format]
    return features * form.blocks(cols) * (form.block_bytes + 1) + 2 * rows * (features + cols)


def _reference(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    """The trial widens every float, and a tensor scale has to be fp32."""
    if weight.tensor_scale is not None:
        weight = weight._replace(tensor_scale=weight.tensor_scale.float())
    return quantized_linear.baseline(x, weight, bias, quantize_input)


@kernelgate.op(
    cases=[
        *_cases((32, 8192, 2560), ("mxfp4", "nvfp4", "mxfp6_e2m3"), bias=(False, True)),
        *_cases((384, 8192, 2560), ("mxfp4", "nvfp4"), bias=(False, True)),
        *_cases((384, 8192, 2560), ("mxfp6_e2m3",), bias=(False,), dtype=("bfloat16",)),
        *_cases((2048, 4096, 4096), ("mxfp4", "nvfp4"), bias=(False, True), quantize_input=(True,)),
    ],
    edge_cases=[
        *_cases((19, 150, 4480), ("mxfp4", "mxfp6_e3m2"), spread=(9,)),
        *_cases((70, 150, 1280), ("mxfp6_e3m2",), spread=(9,)),
        *_cases((3, 50, 333), ("nvfp4", "mxfp6_e3m2"), tensor_scale=(False,)),
    ],
    inputs=_inputs,
    bucket=_size_class,
    reference=_reference,
    flops=lambda rows, features, cols, **_: 2 * rows * features * cols,
    bytes=_bytes,
    needs_gpu=True,
)
def quantized_linear(
    x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False
) -> torch.Tensor:
    """`F.linear` with the matrix that `weight` stands for. `quantize_input` first rounds x to the weight's format."""
    if is_autocast(x):
        x, bias = autocast(x, bias)
    if (error := cannot_multiply(x, weight, bias)) is not None:
        raise error
    if quantize_input:
        x = rounded(x, weight.format)
    return torch.nn.functional.linear(x, dequantize(weight, x.dtype), bias)


def _fits(x: torch.Tensor, weight: Quantized, bias: Bias) -> bool:
    return (
        cannot_multiply(x, weight, bias) is None
        and x.is_cuda
        and x.dtype in _DTYPES
        and x.numel() > 0
        and 0 < weight.data.shape[0] < 2**30
        and weight.cols < 2**30
        and not is_autocast(x)
        and not needs_grad(x)
        and not (bias is not None and needs_grad(bias))
    )


def _fits_streaming(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    return _fits(x, weight, bias) and _is_few(x)


def _fits_converting(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    return _fits_streaming(x, weight, bias) and x.dtype == torch.float16  # which is all that the instructions give


def _fits_wgmma(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    return (
        _fits(x, weight, bias)
        and _STREAMED_ROWS * weight.cols < x.numel() <= SOME_ROWS * weight.cols
        and weight.cols % 128 == 0
        and weight.cols <= 2**24  # a block's offsets are 32 bits
        and weight.data.shape[0] % 2 == 0
    )


def _fits_tiled(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    """Where a case could promote it, only the calls on which it beats a product with a gated `dequantize`."""
    if not _fits(x, weight, bias):
        return False
    if not _suits_fusing(x, weight):
        return _size_class(x, weight, bias, quantize_input) == "other"
    # It doesn't split the columns, so it needs many features; and it loads scales quickly only in aligned runs.
    is_short = x.numel() <= 32 * weight.cols
    return is_short and weight.data.shape[0] >= 8192 and weight.cols % 512 == 0 and weight.format != "nvfp4"


def _fits_block_scaled(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    return quantize_input and _fits(x, weight, bias) and weight.format == "mxfp4"


def _fits_scaled_mm(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> bool:
    return (
        quantize_input
        and _fits(x, weight, bias)
        and weight.format == "nvfp4"
        and weight.cols % 32 == 0
        and weight.data.shape[0] % 16 == 0
    )


_STREAMING_NEEDS = ["mma.sync", "memory.cp_async"]


@quantized_linear.variant("streaming", requires=_STREAMING_NEEDS, accepts=_fits_streaming, packages=["cuda-bindings"])
def streaming(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.streaming(rounded(x, weight.format) if quantize_input else x, weight, bias)


@quantized_linear.variant(
    "streaming_cvt",
    requires=[*_STREAMING_NEEDS, "dtype.fp4", "dtype.fp6"],
    accepts=_fits_converting,
    packages=["cuda-bindings"],
)
def streaming_cvt(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.streaming_cvt(rounded(x, weight.format) if quantize_input else x, weight, bias)


@quantized_linear.variant(
    "wgmma",
    requires=["mma.wgmma", "memory.mbarrier", "memory.cp_async"],
    accepts=_fits_wgmma,
    packages=["cuda-bindings"],
)
def wgmma(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.wgmma(rounded(x, weight.format) if quantize_input else x, weight, bias)


def _prepare(
    variant: str, x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False
) -> Product | None:
    if quantize_input or not is_ready(x, weight.data, weight.scales, bias):
        return None
    return launchers.prepare(variant, x, weight)


for _name in ("streaming", "streaming_cvt", "wgmma"):
    quantized_linear.preparers[_name] = functools.partial(_prepare, _name)


@quantized_linear.variant("tiled", requires=["triton.kernel"], accepts=_fits_tiled)
def tiled(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.tiled(rounded(x, weight.format) if quantize_input else x, weight, bias)


@quantized_linear.variant("block_scaled", requires=["triton.dot_scaled_fp4"], accepts=_fits_block_scaled)
def block_scaled(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.block_scaled(x, weight, bias)


@quantized_linear.variant("scaled_mm", requires=["torch.fp4_matmul"], accepts=_fits_scaled_mm)
def scaled_mm(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
    return launchers.scaled_mm(x, weight, bias)

"""RMS norm: the op and its variants."""

from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.kernels import _layers
from kernelgate.kernels._launch import any_needs_grad, holds_gpu_floats
from kernelgate.kernels._layers.liger import VARIANT, WIDEST, takes
from kernelgate.kernels._norm import cases, fused, liger, plain

_LARGEST_FLOAT = torch.finfo(torch.float32).max


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    bytes=cases.traffic,
    unbucketed=["weight", "residual"],
    any_layout=True,
    needs_gpu=True,
)
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Any:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension, computed in at least fp32.

    residual: it is added to x first, and the result is a pair: the norm, and that sum.
    offset: 1 for Gemma. It has no effect without a weight.
    cast_first: round to x's dtype before the weight is applied, as Llama does. A wider weight then widens the result.
    """
    plain.check(x, weight, eps, residual, offset)
    if residual is None:
        return plain.rms_norm(x, weight, eps, offset, cast_first)
    total = x + residual
    return plain.rms_norm(total, weight, eps, offset, cast_first), total


def _fits(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> bool:
    if not _layers.is_valid_eager_call(plain.check, x, weight, eps, residual, offset):
        return False
    result = fused.result_dtype(x.dtype, None if weight is None else weight.dtype, cast_first)
    return (
        _layers.lies_in_vectors(x)
        and (weight is None or holds_gpu_floats(weight))
        and (residual is None or (residual.dtype == x.dtype and _layers.lies_in_vectors(residual)))
        and x.shape[-1] <= fused.widest_row(x.dtype, result)
        and abs(eps) + abs(offset) <= _LARGEST_FLOAT
    )


@rms_norm.variant("fused", requires=["warp.shuffle"], accepts=_fits, packages=["cuda-bindings"])
def rms_norm_fused(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Any:
    if _layers.is_observed():
        return rms_norm.baseline(x, weight, eps, residual=residual, offset=offset, cast_first=cast_first)
    if any_needs_grad(x, weight, residual):
        return fused.Tracked.apply(x, weight, residual, (eps, offset, bool(cast_first)))  # type: ignore[no-untyped-call]
    return fused.forward(x, weight, residual, eps, offset, bool(cast_first))


def _prepare_fused(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Callable[..., Any] | None:
    return None if any_needs_grad(x, weight, residual) else fused.planned(x, weight, residual, bool(cast_first))


rms_norm.preparers["fused"] = _prepare_fused


def _fits_liger(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> bool:
    return (
        _layers.is_valid_eager_call(plain.check, x, weight, eps, residual, offset)
        and residual is None
        and takes(x)
        and x.shape[-1] <= WIDEST
        and (weight is None or (takes(weight) and (weight.dtype == x.dtype or not cast_first)))  # it returns x's dtype
        and abs(eps) + abs(offset) <= _LARGEST_FLOAT
    )


@rms_norm.variant(**VARIANT, accepts=_fits_liger)
def rms_norm_liger(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Any:
    if _layers.is_observed():
        return rms_norm.baseline(x, weight, eps, offset=offset, cast_first=cast_first)
    return liger.Norm.apply(x, weight, float(eps), float(offset), bool(cast_first))  # type: ignore[no-untyped-call]

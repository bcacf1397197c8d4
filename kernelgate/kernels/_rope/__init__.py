"""Rotary position embedding: the op and its variants."""

from collections.abc import Callable

import torch

import kernelgate
from kernelgate.kernels import _layers
from kernelgate.kernels._launch import VECTOR_BYTES, any_needs_grad, holds_gpu_floats, needs_grad
from kernelgate.kernels._layers.liger import VARIANT, WIDEST, takes
from kernelgate.kernels._rope import cases, fused, liger, plain


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    bytes=cases.traffic,
    unbucketed=["k", "cos", "sin"],
    any_layout=True,
    needs_gpu=True,
)
def rope(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and for k, as transformers' `apply_rotary_pos_emb` computes it.

    q and k are [batch, heads, tokens, width], or with `unsqueeze_dim=2`, [batch, tokens, heads, width]. cos and sin are
    [batch or 1, tokens, rotated], and the first `rotated` elements of each head are rotated.
    interleaved: an element's partner is its neighbour, and not the one half the rotated width away.
    keep_dtype: the results have the dtypes of q and k, even if cos and sin are wider.
    """
    plain.check(q, k, cos, sin, unsqueeze_dim)
    return (
        plain.rope(q, cos, sin, unsqueeze_dim, interleaved, keep_dtype),
        plain.rope(k, cos, sin, unsqueeze_dim, interleaved, keep_dtype),
    )


def _fits(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, unsqueeze_dim: int = 1, **_: bool
) -> bool:
    return (
        _layers.is_valid_eager_call(plain.check, q, k, cos, sin, unsqueeze_dim)
        and all(map(_layers.lies_in_vectors, (q, k)))
        and k.dtype == q.dtype
        and all(holds_gpu_floats(table) and not needs_grad(table) for table in (cos, sin))
        and all(x.shape[-1] // 2 * q.itemsize % VECTOR_BYTES == 0 for x in (q, cos))
    )


@rope.variant("fused", accepts=_fits, packages=["cuda-bindings"])
def rope_fused(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    if _layers.is_observed():
        return rope.baseline(q, k, cos, sin, unsqueeze_dim, interleaved=interleaved, keep_dtype=keep_dtype)
    options = unsqueeze_dim, bool(interleaved), q.dtype if keep_dtype else None
    if any_needs_grad(q, k):
        return fused.Tracked.apply(q, k, cos, sin, options)  # type: ignore[no-any-return, no-untyped-call]
    return fused.rotate(q, k, cos, sin, options)


def _prepare_fused(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> Callable[..., fused.Pair] | None:
    options = unsqueeze_dim, bool(interleaved), q.dtype if keep_dtype else None
    return None if any_needs_grad(q, k) else fused.planned(q, k, cos, sin, options)


rope.preparers["fused"] = _prepare_fused


def _fits_liger(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> bool:
    return (
        _layers.is_valid_eager_call(plain.check, q, k, cos, sin, unsqueeze_dim)
        and not interleaved
        and all(map(takes, (q, k, cos, sin)))
        and not (needs_grad(cos) or needs_grad(sin))
        and k.dtype == q.dtype
        and (cos.dtype == q.dtype or (keep_dtype and cos.dtype == torch.float32))  # it computes in the tables' dtype
        and all(x.shape[unsqueeze_dim] * x.shape[-1] <= WIDEST for x in (q, k))
    )


@rope.variant(**VARIANT, accepts=_fits_liger)
def rope_liger(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    if _layers.is_observed():
        return rope.baseline(q, k, cos, sin, unsqueeze_dim, keep_dtype=keep_dtype)
    return liger.Rotation.apply(q, k, cos, sin, unsqueeze_dim)  # type: ignore[no-any-return, no-untyped-call]

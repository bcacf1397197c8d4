"""Top-k on the last dimension: the op and its variants."""

from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.kernels._launch import holds_gpu_floats, needs_grad, traceable
from kernelgate.kernels._topk import cases
from kernelgate.kernels._topk.rows import Launch, Rows, as_rows, results

Pair = tuple[torch.Tensor, torch.Tensor]

_MOST_BLOCKS = _MOST_COLS = 2**31 - 1  # a grid's limit; and an index is 32 bits, with room for some past the row's end


@kernelgate.op(
    cases=cases.CASES,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    reference=cases.reference,
    compare=cases.compare,
    bytes=lambda rows, cols, k, dtype, **_: rows * ((cols + k) * getattr(torch, dtype).itemsize + 8 * k),
    any_layout=True,
    needs_gpu=True,
)
def topk(x: torch.Tensor, k: int) -> torch.return_types.topk:
    """`torch.topk(x, k)`: the k largest values along the last dimension, largest first, and their indices."""
    cols = x.shape[-1] if x.ndim else 1
    if not 0 <= k <= cols:
        raise ValueError(f"k must be from 0 to the size of the last dimension, {cols}, and is {k}")
    return torch.topk(x, k)


def _prepare_baseline(x: torch.Tensor, k: int) -> Callable[..., torch.return_types.topk] | None:
    is_valid = isinstance(x, torch.Tensor) and x.ndim > 0 and type(k) is int and 0 <= k <= x.shape[-1]
    return (lambda x, k: torch.topk(x, k)) if is_valid else None


topk.preparers["baseline"] = _prepare_baseline


def _fits(x: torch.Tensor, k: int, least_cols: int, most_cols: int, most_k: int) -> bool:
    return (
        holds_gpu_floats(x)
        and x.ndim > 0
        and least_cols <= x.shape[-1] <= most_cols
        and isinstance(k, int | torch.SymInt)
        and not isinstance(k, bool)
        and 1 <= k <= most_k
        and k <= x.shape[-1]
        and 0 < x.numel() <= _MOST_BLOCKS * x.shape[-1]
    )


def _planned(rows: Rows, k: int, by_warps: bool) -> Launch:
    """The launchers are imported on first use, so that the op works where cuda-bindings is missing or broken."""
    from kernelgate.kernels._topk import radix, warp

    return warp.planned(rows, k) if by_warps else radix.planned(rows, k)


def _launch(x: torch.Tensor, k: int, by_warps: bool) -> Pair:
    x, rows = as_rows(x)
    return _planned(rows, k, by_warps)(x)


_select = traceable("topk", _launch, lambda x, k, by_warps: results(x, k))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, k: int, by_warps: bool) -> Pair:
        values, indices = _select(x, k, by_warps)
        context.mark_non_differentiable(indices)
        context.set_materialize_grads(False)
        context.save_for_backward(indices)
        context.shape = x.shape
        return values, indices

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None, _: None) -> tuple[torch.Tensor | None, None, None]:
        if gradient is None:
            return None, None, None
        (indices,) = context.saved_tensors
        return gradient.new_zeros(context.shape).scatter_(-1, indices, gradient), None, None


def _add(name: str, requires: list[str], least_cols: int, most_cols: int, most_k: int) -> None:
    by_warps = name == "warp"

    @topk.variant(
        name,
        requires=requires,
        accepts=lambda x, k: _fits(x, k, least_cols, most_cols, most_k),
        packages=["cuda-bindings"],
    )
    def variant(x: torch.Tensor, k: int) -> torch.return_types.topk:
        select: Callable[..., Pair] = _Differentiable.apply if needs_grad(x) else _select
        return torch.return_types.topk(select(x, k, by_warps))

    def prepare(x: torch.Tensor, k: int) -> Callable[..., torch.return_types.topk] | None:
        if needs_grad(x) or not x.is_contiguous():
            return None
        launch, named = _planned(as_rows(x)[1], k, by_warps), torch.return_types.topk
        return lambda x, k: named(launch(x))

    topk.preparers[name] = prepare


_add("warp", ["warp.shuffle", "warp.vote"], 1, cases.WARP_COLS, cases.WARP_K)
_add("radix", ["warp.shuffle", "warp.redux"], 1, cases.BLOCK_COLS, cases.MOST_K)
_add("segments", ["warp.shuffle", "warp.redux"], cases.BLOCK_COLS + 1, _MOST_COLS, cases.MOST_K)

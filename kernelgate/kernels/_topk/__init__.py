"""Top-k on the last dimension: the op and its variants."""

from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.kernels._launch import holds_gpu_floats, needs_grad, traceable
from kernelgate.kernels._topk import cases
from kernelgate.kernels._topk.rows import results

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


# The launchers are imported on first use, so that the op works where cuda-bindings is missing or broken.
def _launch_warp(x: torch.Tensor, k: int) -> Pair:
    from kernelgate.kernels._topk.warp import launch

    return launch(x, k)


def _launch_block(x: torch.Tensor, k: int) -> Pair:
    from kernelgate.kernels._topk.radix import launch

    return launch(x, k)


_warp = traceable("topk_warp", _launch_warp, results)
_block = traceable("topk_block", _launch_block, results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, k: int, launch: Callable[..., Pair]) -> Pair:
        values, indices = launch(x, k)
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


def _run(launch: Callable[..., Pair], x: torch.Tensor, k: int) -> torch.return_types.topk:
    pair = _Differentiable.apply(x, k, launch) if needs_grad(x) else launch(x, k)  # type: ignore[no-untyped-call]
    return torch.return_types.topk(pair)


@topk.variant(
    "warp",
    requires=["warp.shuffle", "warp.vote"],
    accepts=lambda x, k: _fits(x, k, 1, cases.WARP_COLS, cases.WARP_K),
    packages=["cuda-bindings"],
)
def topk_warp(x: torch.Tensor, k: int) -> torch.return_types.topk:
    return _run(_warp, x, k)


@topk.variant(
    "radix",
    requires=["warp.shuffle", "warp.redux"],
    accepts=lambda x, k: _fits(x, k, 1, cases.BLOCK_COLS, cases.MOST_K),
    packages=["cuda-bindings"],
)
def topk_radix(x: torch.Tensor, k: int) -> torch.return_types.topk:
    return _run(_block, x, k)


@topk.variant(
    "segments",
    requires=["warp.shuffle", "warp.redux"],
    accepts=lambda x, k: _fits(x, k, cases.BLOCK_COLS + 1, _MOST_COLS, cases.MOST_K),
    packages=["cuda-bindings"],
)
def topk_segments(x: torch.Tensor, k: int) -> torch.return_types.topk:
    return _run(_block, x, k)

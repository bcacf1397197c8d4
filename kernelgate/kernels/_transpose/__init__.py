"""Transpose: the op and its variants."""

from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.kernels._launch import is_ready, needs_grad, traceable
from kernelgate.kernels._transpose import cases, shapes


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    tolerance=0,
    bytes=cases.traffic,
    any_layout=True,
    needs_gpu=True,
)
def transpose(x: torch.Tensor) -> torch.Tensor:
    """A new contiguous tensor, with the last two dimensions of `x` swapped."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"transpose: x must be a tensor, not {type(x).__name__}")
    if x.ndim < 2:
        raise ValueError(f"transpose: x needs at least two dimensions, and its shape is {tuple(x.shape)}")
    return x.mT.clone(memory_format=torch.contiguous_format)


def _launch(x: torch.Tensor, variant: str) -> torch.Tensor:
    from kernelgate.kernels._transpose import launchers  # late, so that the op works without cuda-bindings

    return launchers.launch(x, variant)


run = traceable("transpose", _launch, lambda x, variant: x.new_empty(x.mT.shape))


class _Tracked(torch.autograd.Function):
    """The gradient is a view, as in torch: whatever reads it next can often do so in place."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, variant: str) -> Any:
        return run(x, variant)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad.mT, None


def _add(name: str, suits: Callable[[torch.Tensor], bool], *requires: str, gradients: bool = False) -> None:
    def variant(x: torch.Tensor) -> torch.Tensor:
        if needs_grad(x):
            return _Tracked.apply(x, name)  # type: ignore[no-any-return, no-untyped-call]
        return run(x, name)

    def accepts(x: torch.Tensor) -> bool:
        return shapes.are_matrices(x) and (gradients or not needs_grad(x)) and suits(x)

    def prepare(x: torch.Tensor) -> Callable[..., torch.Tensor] | None:
        from kernelgate.kernels._transpose.launchers import planned

        return planned(name, x.shape, x.dtype, x.get_device()) if is_ready(x) else None

    transpose.preparers[name] = prepare
    transpose.variant(name, requires=requires, accepts=accepts, packages=["cuda-bindings"])(variant)


def _even(x: torch.Tensor) -> bool:
    return not shapes.is_thin(x) and shapes.is_even(x)


def _ragged(x: torch.Tensor) -> bool:
    return not shapes.is_thin(x) and not shapes.is_even(x)


# Calls that need gradients have buckets of their own. One variant for each class spares those a ladder of trials.
_add("scalar", _even)
_add("padded", _even)
_add("swizzled", _even, gradients=True)
_add("cp_async", _even, "memory.cp_async")
_add("tma_32b", shapes.suits_tma, "memory.mbarrier", "tma.swizzle_32b")
_add("tma_64b", shapes.suits_tma, "memory.mbarrier", "tma.swizzle_64b")
_add("tma_128b", shapes.suits_tma, "memory.mbarrier", "tma.swizzle_128b")
_add("shifted", _ragged, "memory.cp_async", gradients=True)
_add("fitted", shapes.suits_fitted, gradients=True)

"""Copy: the op and its variants."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import kernelgate
from kernelgate.kernels import _transpose
from kernelgate.kernels._copy import cases
from kernelgate.kernels._launch import needs_grad, traceable
from kernelgate.kernels._transpose import shapes

_PERSISTENCE = "memory.l2_persistence"
_WORTH_KEEPING = 2**20  # bytes: memory delivers fewer in a fraction of a launch
# A probe can borrow cuda-bindings, so a feature may be on where this process lacks them.
_CAN_LAUNCH = bool(find_spec("cuda") and find_spec("cuda.bindings"))


@kernelgate.op(
    cases=cases.TIMED,
    edge_cases=cases.EDGES,
    inputs=cases.inputs,
    bucket=cases.size_class,
    tolerance=0,
    bytes=_transpose.cases.traffic,
    any_layout=True,
    needs_gpu=True,
)
def copy(x: torch.Tensor, *, reused: bool = False) -> torch.Tensor:
    """A new contiguous tensor with the values of `x`.

    `reused` says that `x` will soon be read again. Where L2 can keep data, it then keeps as much of `x` as fits in the
    part that is set aside for that.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"copy: x must be a tensor, not {type(x).__name__}")
    return x.clone(memory_format=torch.contiguous_format)


def _launch(x: torch.Tensor, variant: str) -> torch.Tensor:
    # Late, so that the op works without cuda-bindings.
    if variant == "transposed":
        from kernelgate.kernels._transpose.launchers import launch as turn

        return turn(x.mT, "swizzled" if shapes.is_even(x) else "shifted")
    from kernelgate.kernels._copy.launchers import launch

    return launch(x, variant)


_run = traceable("copy", _launch, lambda x, variant: x.new_empty(x.shape))


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, variant: str) -> Any:
        return _run(x, variant)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


def _add(name: str, suits: Callable[[torch.Tensor], bool], *requires: str) -> None:
    needs_reuse = _PERSISTENCE in requires

    def variant(x: torch.Tensor, *, reused: bool = False) -> torch.Tensor:
        if needs_grad(x):
            return _Tracked.apply(x, name)  # type: ignore[no-any-return, no-untyped-call]
        return _run(x, name)

    def accepts(x: torch.Tensor, *, reused: bool = False) -> bool:
        return (bool(reused) or not needs_reuse) and shapes.is_movable(x) and suits(x)

    def prepare(x: torch.Tensor, *, reused: bool = False) -> Callable[..., torch.Tensor] | None:
        from kernelgate.kernels._copy import launchers

        return None if name == "transposed" or needs_grad(x) else launchers.prepare(x, name)

    copy.preparers[name] = prepare
    asked = _asks_to_persist if needs_reuse else None
    copy.variant(name, requires=requires, accepts=accepts, packages=["cuda-bindings"], asked=asked)(variant)


def _asks_to_persist(x: torch.Tensor, *, reused: bool = False) -> bool:
    if not (reused and _CAN_LAUNCH and shapes.is_movable(x)):
        return False
    return x.numel() * x.dtype.itemsize >= _WORTH_KEEPING and kernelgate.enabled(_PERSISTENCE, x.device)


def _contiguous(x: torch.Tensor) -> bool:
    return x.is_contiguous()


def _aligned(x: torch.Tensor) -> bool:
    return x.is_contiguous() and shapes.seems_aligned(x)


def _misaligned(x: torch.Tensor) -> bool:
    return x.is_contiguous() and not shapes.seems_aligned(x)


_add("scalar", _contiguous)
_add("vector", _aligned)
_add("unrolled", _aligned)
_add("cp_async", _aligned, "memory.cp_async")
_add("bulk", _aligned, "memory.mbarrier", "tma.l2_promotion_none")  # the plainest probe of TMA
_add("persisting", _aligned, _PERSISTENCE)
_add("shifted", _misaligned)
_add("transposed", cases.is_transposed, "memory.cp_async")

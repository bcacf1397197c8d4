"""Softmax: the op and its variants."""

from collections.abc import Callable
from typing import Any

import torch

import kernelgate
from kernelgate.kernels._launch import aligned, holds_gpu_floats, is_plain, is_ready, needs_grad, traceable
from kernelgate.kernels._softmax import cases

# Each variant in CUDA C++: the features that it needs, and the bytes of the rows that it takes (over, up to).
_CLUSTERS = ["warp.shuffle", "cluster.dsmem", "memory.mbarrier"]
_IN_CUDA = {
    "warp": (["warp.shuffle", "memory.cp_async"], 0, cases.WARP),
    "block": (["warp.shuffle"], cases.WARP, cases.BLOCK),
    "cluster": ([*_CLUSTERS, "cluster.size_4", "cluster.size_8"], cases.BLOCK, cases.CLUSTER),
    "cluster_16": ([*_CLUSTERS, "cluster.size_16"], cases.SMALL_CLUSTER, cases.CLUSTER),
    "two_pass": (["warp.shuffle"], cases.BLOCK, 1 << 39),  # in 256 parts, each within 32-bit offsets
}


@kernelgate.op(
    cases=cases.timed(),
    edge_cases=cases.edges(),
    inputs=cases.inputs,
    bucket=cases.size_class,
    bytes=cases.traffic,
    needs_gpu=True,
)
def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`torch.softmax(x, dim)`."""
    return torch.softmax(x, dim)


def _fits(x: torch.Tensor, dim: int, over: int, up_to: int) -> bool:
    return (
        holds_gpu_floats(x)
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # which makes the result fp32
        and cases.on_last_dim(x, dim)
        and over < x.shape[-1] * x.dtype.itemsize <= up_to
        and x.numel() > 0
    )


# The launchers are imported on first use, so that the op works where Triton or cuda-bindings is missing or broken.
def _launch_one_pass(x: torch.Tensor) -> torch.Tensor:
    from kernelgate.kernels._softmax.one_pass import launch

    return launch(x.contiguous())


def _launch_forward(x: torch.Tensor, variant: str) -> torch.Tensor:
    from kernelgate.kernels._softmax.in_cuda import launch

    return launch(variant, aligned(x.contiguous()))


def _launch_backward(y: torch.Tensor, dy: torch.Tensor, variant: str) -> torch.Tensor:
    from kernelgate.kernels._softmax.in_cuda import launch

    return launch(variant, aligned(y.contiguous()), aligned(dy.contiguous()))


def _like(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


_one_pass = traceable("softmax_one_pass", _launch_one_pass, _like)
_forward = traceable("softmax_forward", _launch_forward, _like)
_backward = traceable("softmax_backward", _launch_backward, _like)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, variant: str) -> torch.Tensor:
        y = _forward(x, variant)
        ctx.save_for_backward(y)
        ctx.variant = variant
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        (y,) = ctx.saved_tensors
        # Gradients are enabled here only for a second derivative, which torch's formula has.
        if torch.compiler.is_compiling() or (not torch.is_grad_enabled() and is_plain(dy)):
            return _backward(y, dy, ctx.variant), None
        return torch._softmax_backward_data(dy, y, -1, y.dtype), None


@softmax.variant(
    "one_pass",
    requires=["triton.kernel"],
    accepts=lambda x, dim=-1: _fits(x, dim, 0, cases.BLOCK) and not needs_grad(x),
)
def softmax_one_pass(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return _one_pass(x)


def _add(name: str, requires: list[str], over: int, up_to: int) -> None:
    @softmax.variant(
        name, requires=requires, accepts=lambda x, dim=-1: _fits(x, dim, over, up_to), packages=["cuda-bindings"]
    )
    def variant(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        if needs_grad(x):
            return _Tracked.apply(x, name)  # type: ignore[no-any-return, no-untyped-call]
        return _forward(x, name)

    def prepare(x: torch.Tensor, dim: int = -1) -> Callable[..., torch.Tensor] | None:
        from kernelgate.kernels._softmax.in_cuda import planned

        if not is_ready(x):
            return None
        run = planned(name, x.shape, x.dtype, False, x.get_device())
        return lambda x, dim=-1: run(x.data_ptr(), 0)

    softmax.preparers[name] = prepare


for _name, _terms in _IN_CUDA.items():
    _add(_name, *_terms)

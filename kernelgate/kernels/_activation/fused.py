"""Launching gated.cu, forward and backward. With no `up`, it is the second half of each of `gate`'s rows."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelgate.kernels import _layers
from kernelgate.kernels._activation import plain
from kernelgate.kernels._launch import PLANS, allocator, any_needs_grad
from kernelgate.kernels._layers import launch, layout
from kernelgate.kernels._layers.layout import Sizes

THREADS = 256

_SOURCE = Path(__file__).with_name("gated.cu")

Gradients = tuple[torch.Tensor, torch.Tensor | None]


def gated(function: int, gate: torch.Tensor, up: torch.Tensor | None) -> torch.Tensor:
    if _layers.is_observed():
        return plain.gated(function, gate, up)
    if any_needs_grad(gate, up):
        return _Tracked.apply(function, gate, up)  # type: ignore[no-any-return, no-untyped-call]
    return _forward(function, gate, up)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: int, gate: torch.Tensor, up: torch.Tensor | None) -> torch.Tensor:
        ctx.function = function
        ctx.save_for_backward(gate, up)
        return _forward(function, gate, up)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if _layers.kernel_may_differentiate(d_out):
            return None, *_backward(ctx.function, gate, up, d_out)
        return None, *_layers.gradients_by_torch(functools.partial(plain.gated, ctx.function), (gate, up), d_out)


def prepare(function: int, gate: torch.Tensor, up: torch.Tensor | None) -> Callable[..., torch.Tensor] | None:
    return None if any_needs_grad(gate, up) else _planned(function, gate, up, None)


def _forward(function: int, gate: torch.Tensor, up: torch.Tensor | None) -> torch.Tensor:
    run: Callable[..., torch.Tensor] | None = _planned(function, gate, up, None)
    return run(gate, up) if run else _forward(function, *launch.packed(gate, up))


def _backward(function: int, gate: torch.Tensor, up: torch.Tensor | None, d_out: torch.Tensor) -> Gradients:
    run: Callable[..., Gradients] | None = _planned(function, gate, up, d_out)
    return run(gate, up, d_out) if run else _backward(function, *launch.packed(gate, up, d_out))


def _planned(
    function: int, gate: torch.Tensor, up: torch.Tensor | None, d_out: torch.Tensor | None
) -> Callable[..., Any] | None:
    """None if a tensor must be copied first. With `d_out`, it is the backward pass."""
    up_at, up_strides = (0, None) if up is None else (up.data_ptr(), up.stride())
    d_out_at, d_out_strides = (0, None) if d_out is None else (d_out.data_ptr(), d_out.stride())
    if (gate.data_ptr() | up_at | d_out_at) & 15:
        return None
    return _plan(function, gate.shape, gate.dtype, gate.stride(), up_strides, d_out_strides, gate.get_device())


@functools.lru_cache(maxsize=PLANS)
def _plan(
    function: int, whole: Sizes, dtype: torch.dtype, gate: Sizes, up: Sizes | None, d_out: Sizes | None, device: int
) -> Callable[..., Any] | None:
    """From `gate`'s shape and each tensor's strides."""
    shape = (*whole[:-1], whole[-1] if up else whole[-1] // 2)
    written = tuple(whole) if d_out else shape
    strides, chunk = layout.dense_strides(written, gate), layout.chunk_length(dtype)
    tensors = [strides, gate, up or gate, *([d_out] if d_out else [])]
    if (walk := layout.walk(shape, tensors, chunk, by_chunk=True)) is None:
        return None
    name, call = ("gated_backward", "5P") if d_out else ("gated_forward", "3P")
    kernel = launch.load(_SOURCE, name, device, ELEMENT=dtype, CHUNK=chunk, FUNCTION=function)
    chunks, half = math.prod(shape) // chunk, shape[-1] * dtype.itemsize
    run = launch.bind(kernel, device, -(-chunks // THREADS), THREADS, call, (chunks, *walk))
    new = allocator(device, written, dtype, strides)

    def forward(gate: torch.Tensor, up: torch.Tensor | None = None, *, approximate: str = "") -> torch.Tensor:
        out, gate_at = new(), gate.data_ptr()
        run(gate_at, gate_at + half if up is None else up.data_ptr(), out.data_ptr())
        return out

    def backward(gate: torch.Tensor, up: torch.Tensor | None, d_out: torch.Tensor) -> Gradients:
        d_gate, d_up = new(), None if up is None else new()
        up_at = gate.data_ptr() + half if up is None else up.data_ptr()
        d_up_at = d_gate.data_ptr() + half if d_up is None else d_up.data_ptr()
        run(gate.data_ptr(), up_at, d_out.data_ptr(), d_gate.data_ptr(), d_up_at)
        return d_gate, d_up

    return backward if d_out else forward

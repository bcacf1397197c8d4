"""Our own kernels as two operators, joined for autograd. Triton is imported on the first launch."""

from typing import Any

import torch
from torch import Tensor

from kernelgate.flags.tracing import constant_when_compiled
from kernelgate.kernels._attention import masks
from kernelgate.kernels._attention.layout import packed
from kernelgate.kernels._launch import are_plain_gradients, is_traced, traceable

_NARROW = 128
_WIDE_BACKWARD_BYTES = 208 * 1024  # of shared memory, for the backward pass of any wider heads


def fits(call: masks.Call) -> bool:
    return call.q.shape[3] <= _NARROW or not call.training() or _has_room(call.q.device)


@constant_when_compiled
def _has_room(device: torch.device) -> bool:
    properties: Any = torch.cuda.get_device_properties(device)
    return bool(properties.shared_memory_per_block_optin >= _WIDE_BACKWARD_BYTES)


def attend(call: masks.Call) -> Tensor:
    run = _Eager.apply if call.training() and not is_traced() else _traceable_forward
    out: Tensor = run(call.q, call.k, call.v, call.ids(), *call.band(), call.scale)[0]
    return out


def _empty_like(x: Tensor) -> Tensor:
    """With heads inside tokens if x has them so, as a model wants it back."""
    batch, heads, length, width = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(batch, length, heads, width).transpose(1, 2)
    return x.new_empty(x.shape)


def _empty_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_like(q), _empty_like(k), _empty_like(v)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor | None, low: int, high: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    from kernelgate.kernels._attention.forward import launch

    out, log_sums = _empty_outputs(q)
    ids = None if ids is None else ids.contiguous()
    launch(packed(q), packed(k), packed(v), out, log_sums, ids, low, high, scale or q.shape[3] ** -0.5)
    return out, log_sums


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ids: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    low: int,
    high: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from kernelgate.kernels._attention.backward import launch

    saved, gradients = (packed(q), packed(k), packed(v), packed(out), log_sums.contiguous()), _empty_gradients(q, k, v)
    ids = None if ids is None else ids.contiguous()
    launch(saved, packed(d_out), gradients, ids, low, high, scale or q.shape[3] ** -0.5)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.scalars = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    # Given a batch of gradients, torch calls an operator once for each.
    run = _traceable_backward if are_plain_gradients(d_out) else torch.ops.kernelgate.attention_banded_backward
    return *run(*ctx.saved_tensors, d_out, *ctx.scalars), None, None, None, None


class _Eager(torch.autograd.Function):
    """The same formula without the operators, whose dispatch would cost as much as the launches."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *upstream)


_traceable_forward = traceable("attention_banded", _forward, _empty_outputs)
_traceable_backward = traceable("attention_banded_backward", _backward, _empty_gradients)
torch.library.register_autograd("kernelgate::attention_banded", _differentiate, setup_context=_save)

"""The implementations of transformers' experts: its own, and `permuted`, a leaner form of its `grouped_mm`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernelgate.models import arithmetic, mlps, patching

_MOST_COPIED_BYTES = 256 << 20
_MOE = "transformers.integrations.moe"


@contextlib.contextmanager
def implementation(model: Any, option: str) -> Iterator[None]:
    before = model.config._experts_implementation
    model.set_experts_implementation("grouped_mm" if option == "permuted" else option)
    ways: dict[str, patching.Serve] = {"batched_mm": functools.partial(_unless_large, before), "permuted": _permuted}
    layers = filter(mlps.holds_experts, model.modules()) if option in ways else ()
    with patching.kept([patching.wrap(layer, "forward", ways[option]) for layer in layers]):
        yield
    model.set_experts_implementation(before)


def _unless_large(usual: str, own: patching.Method, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`batched_mm` copies an expert for each token that is sent to it, and a later batch may be far larger."""
    routes = args[1] if len(args) > 1 else kwargs["top_k_index"]
    size = sum(parameter.nbytes for parameter in layer.parameters())
    if routes.numel() * size // layer.num_experts <= max(size, _MOST_COPIED_BYTES):
        return own(layer, *args, **kwargs)
    now, layer.config._experts_implementation = layer.config._experts_implementation, usual
    try:
        return own(layer, *args, **kwargs)
    finally:
        layer.config._experts_implementation = now


def _permuted(own: patching.Method, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """transformers masks each intermediate, weights the wide rows, and differentiates its gathers by sorting again."""
    if kwargs or len(args) != 3 or not _is_plain(layer, *args):
        return own(layer, *args, **kwargs)
    hidden, routes, weights = args
    # Under expert parallelism a route may lead to another rank, and then has an index past the last expert.
    is_here = routes < layer.num_experts
    experts, order = routes.clamp(max=layer.num_experts - 1).flatten().sort(stable=True)
    places = torch.arange(len(order), device=order.device)
    tokens, back = order // routes.shape[1], torch.empty_like(order).scatter_(0, order, places).view(routes.shape)
    ends = torch.searchsorted(experts, torch.arange(layer.num_experts, device=order.device), right=True, out_int32=True)
    project = functools.partial(sys.modules[_MOE]._grouped_linear, offs=ends, is_transposed=layer.is_transposed)

    inner = layer._apply_gate(project(_Permute.apply(hidden, tokens, back), layer.gate_up_proj))  # type: ignore[no-untyped-call]
    inner = inner * (weights * is_here).reshape(-1, 1).gather(0, order[:, None])
    return _Unpermute.apply(project(inner, layer.down_proj), tokens, back).to(hidden.dtype)  # type: ignore[no-untyped-call]


def _is_plain(layer: Any, hidden: Any, routes: Any, weights: Any) -> bool:
    """transformers turns to `batched_mm` while it decodes. A quantiser or a wrapper leaves other weights."""
    if layer.config._experts_implementation != "grouped_mm" or not layer.has_gate or layer.has_bias:
        return False
    tensors = hidden, weights, layer.gate_up_proj, layer.down_proj
    return (
        all(type(one) in (Tensor, nn.Parameter) and one.dtype in arithmetic.DTYPES for one in tensors)
        and hidden.ndim == routes.ndim == 2
        and routes.numel() > 0
        and not torch._C._are_functorch_transforms_active()
    )


class _Permute(torch.autograd.Function):
    """A row for each route, from its token in `tokens`. `back` has each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, back)
        return rows[tokens]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        return _Unpermute.apply(incoming, *ctx.saved_tensors), None, None  # type: ignore[no-untyped-call]


class _Unpermute(torch.autograd.Function):
    """The sum of each token's rows. Each of the two is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, back)
        return rows[back.flatten()].view(*back.shape, -1).sum(1, dtype=rows.dtype)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        return _Permute.apply(incoming, *ctx.saved_tensors), None, None  # type: ignore[no-untyped-call]

"""Logits that are computed only if something other than a cross-entropy reads them.

The output layer returns a `Deferred` tensor. Casts, scaling, soft capping and rearranging the rows give another, and
`cross_entropy` of one is computed from the hidden states. Any other use computes the real logits.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

Loss = Callable[..., Tensor | None]  # as `linear_cross_entropy`, or None to leave it to torch

_SIZES = ("shape", "size", "ndim", "dim", "numel")
_METADATA = (*_SIZES, "dtype", "device", "requires_grad", "is_cuda", "is_floating_point")
_CASTS = ("float", "contiguous")
_RESHAPES = ("view", "reshape", "flatten")
_FACTORS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1, "true_divide": -1}


class Projection:
    """One call of the output layer. It keeps copies, so the logits are right even after an optimiser's step.

    With `borrow`, the weight is copied only by `keep`, once the loss has freed its working memory.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, loss: Loss, *, borrow: bool = False) -> None:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.hidden = hidden.to(dtype or hidden.dtype, copy=True)
        self._lent: tuple[Tensor, int] | None = None
        # Torch too forbids changing a weight that a backward pass will need.
        if borrow and self.hidden.requires_grad and weight.dtype == self.hidden.dtype:
            self.weight, self._lent = _Alias.apply(weight), (weight, weight._version)  # type: ignore[no-untyped-call]
        else:
            self.weight = weight.to(dtype or weight.dtype, copy=True)
        self.loss, self.has_grad = loss, torch.is_grad_enabled()
        self.is_fused = self.is_read = self.is_gradient_read = False
        self.reader = ""  # the function that first needed them

    def keep(self) -> None:
        if self._lent is not None:
            weight, version = self._lent
            if weight._version != version:
                raise RuntimeError("the output layer's weight was changed in place between its call and the loss")
            with torch.inference_mode(False):
                self.weight.data, self._lent = self.weight.detach().clone(), None

    def logits(self) -> Tensor:
        like = self.hidden.new_empty((*self.hidden.shape[:-1], len(self.weight)), device="meta")
        hidden, weight = self.hidden, self.weight
        return _Recipe(self, lambda: functional.linear(hidden, weight), _Form(hidden)).deferred(like)


class _Alias(torch.autograd.Function):
    """The same memory, in a tensor that autograd doesn't take for a view, so that it can be given other memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.data

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> Tensor | None:
        return incoming


class _Form(NamedTuple):
    """The values are `scale * linear(hidden)`, or with a cap, `cap * tanh` of that."""

    hidden: Tensor
    scale: float = 1.0
    cap: float | None = None


class _Recipe:
    def __init__(self, projection: Projection, compute: Callable[[], Tensor], form: _Form) -> None:
        self.projection, self._compute, self.form = projection, compute, form
        self._real: Tensor | None = None
        self.hooks: list[Any] = []

    def deferred(self, like: Tensor) -> Tensor:
        return _Link.apply(self, like, self.projection.hidden, self.projection.weight)  # type: ignore[no-any-return, no-untyped-call]

    def real(self) -> Tensor:
        if self._real is None:
            projection = self.projection
            projection.is_read = True
            projection.keep()
            with (
                torch.inference_mode(projection.hidden.is_inference()),
                torch.set_grad_enabled(projection.has_grad),
                torch.autocast(projection.hidden.device.type, enabled=False),
            ):
                self._real = self._compute()
            if (node := self._real.grad_fn) is not None:
                # A backward pass must free it last, once `_gradients` has gone through it.
                node._set_sequence_nr(0)  # type: ignore[attr-defined]
            for hook in self.hooks:
                self._real.register_hook(hook)
        return self._real


class Deferred(Tensor):
    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, Deferred) and not first.recipe.projection.is_read:
            with torch._C.DisableTorchFunctionSubclass():
                if (result := _without_reading(first, name, func, args, kwargs)) is not NotImplemented:
                    return result
        if func is torch.autograd.grad and any(isinstance(one, Deferred) for one in args[1]):
            return _asked_gradients(*args, **kwargs)

        def real(deferred: Deferred) -> Tensor:
            projection = deferred.recipe.projection
            projection.reader = projection.reader or name.strip("_")
            projection.is_gradient_read |= name in ("retain_grad", "register_hook")
            return deferred.recipe.real()

        args, kwargs = tree_map_only(Deferred, real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that don't pass through Python."""
        args, kwargs = tree_map_only(Deferred, lambda one: one.recipe.real().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Link(torch.autograd.Function):
    """Gives a deferred tensor its place in the graph, which matters when another autograd.Function takes it."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, like: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        deferred: Deferred = Tensor._make_wrapper_subclass(
            Deferred, like.shape, strides=like.stride(), dtype=like.dtype, device=hidden.device
        )
        deferred.recipe = recipe
        return deferred

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if incoming is None:
            return None, None, None, None
        return None, None, *_gradients(ctx.recipe.real(), ctx.recipe.projection, incoming)


class _Route(torch.autograd.Function):
    """The fused loss. If the program asks for the logits' gradient meanwhile, the backward pass goes through them."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, plain: Callable[[Tensor], Tensor], loss: Tensor, *_: Tensor) -> Tensor:
        ctx.recipe, ctx.plain = recipe, plain
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recipe is None or not ctx.recipe.projection.is_gradient_read:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.recipe = None  # unless the program holds the logits, this frees the copy of the weight
            return None, None, incoming, None, None
        with torch.enable_grad():
            loss = ctx.plain(ctx.recipe.real())
        return None, None, None, *_gradients(loss, ctx.recipe.projection, incoming.to(loss.dtype))


def _gradients(result: Tensor, projection: Projection, incoming: Tensor) -> list[Tensor | None]:
    operands = projection.hidden, projection.weight
    wanted = [one for one in operands if one.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, incoming, retain_graph=True, create_graph=torch.is_grad_enabled()))
    return [next(found) if one.requires_grad else None for one in operands]


def _asked_gradients(outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` for logits. The fused loss reaches them in a pass of its own, so hooks collect theirs."""
    parts: dict[int, list[Tensor]] = {}
    asked = list(inputs)
    with contextlib.ExitStack() as hooks:
        for at, one in enumerate(inputs):
            if isinstance(one, Deferred):
                projection = one.recipe.projection
                projection.is_gradient_read = True
                hooks.enter_context(one.recipe.real().register_hook(parts.setdefault(at, []).append))
                asked[at] = projection.hidden if projection.hidden.requires_grad else projection.weight
        found = list(torch.autograd.grad(outputs, asked, **options))
    for at, gradients in parts.items():
        found[at] = functools.reduce(torch.add, gradients) if gradients else None  # type: ignore[assignment]
    return tuple(found)


def _without_reading(logits: Deferred, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    recipe = logits.recipe
    if name in _METADATA:
        return func(*args, **kwargs)
    if torch.is_grad_enabled() != recipe.projection.has_grad:
        return NotImplemented
    if func is functional.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    if name == "register_hook" and recipe.projection.is_fused and _is_for_sharding(*args[1:], *kwargs.values()):
        recipe.hooks.append(args[1])
        return func(*args, **kwargs)
    rest = args[1:]
    if not args or not _can_defer(name, tree_leaves((rest, kwargs))):
        return NotImplemented
    like = func(torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta"), *rest, **kwargs)
    if not isinstance(like, Tensor) or (form := _next_form(recipe.form, logits, like, name, rest, kwargs)) is None:
        return NotImplemented
    return _Recipe(recipe.projection, lambda: func(recipe.real(), *rest, **kwargs), form).deferred(like)


def _can_defer(name: str, others: list[Any]) -> bool:
    if name in ("to", "type"):  # either may move it to another device
        return all(isinstance(one, torch.dtype) for one in others)
    is_known = name in (*_CASTS, *_RESHAPES, *_FACTORS, "__getitem__", "tanh")
    return is_known and not any(isinstance(one, Tensor) for one in others)


def _next_form(form: _Form, logits: Tensor, like: Tensor, name: str, rest: Sequence[Any], kwargs: Any) -> _Form | None:
    if like.shape[-1:] != logits.shape[-1:] or like.dtype not in (logits.dtype, torch.float32):
        return None
    if name in _RESHAPES:
        hidden = form.hidden.reshape(*like.shape[:-1], form.hidden.shape[-1])
        return form._replace(hidden=hidden) if like.dtype == logits.dtype else None
    if name == "__getitem__":
        rows = _index_of_rows(rest[0], logits.ndim)
        return None if rows is None else form._replace(hidden=form.hidden[rows])
    if name == "tanh":
        return form._replace(cap=1.0) if form.cap is None else None
    if name in _FACTORS:
        if kwargs or not isinstance(rest[0], int | float) or not 0 < rest[0] < math.inf:
            return None
        factor = rest[0] ** _FACTORS[name]
        return form._replace(scale=form.scale * factor) if form.cap is None else form._replace(cap=form.cap * factor)
    return form


def _index_of_rows(index: Any, rank: int) -> tuple[Any, ...] | None:
    """The index, if it is made of slices and takes whole rows."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return None
    reaches_the_last = len(parts) >= rank or ... in parts
    return parts if not reaches_the_last or parts[-1] in (..., slice(None)) else None


def _is_for_sharding(hook: Any) -> bool:
    """FSDP hooks each output to learn that a backward pass has begun, which it learns from the loss too."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.")


def _cross_entropy(
    input: Deferred,
    target: Tensor,
    weight: object = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **rest: Any,
) -> Any:
    is_plain = weight is None and reduction in ("mean", "sum") and not rest.pop("label_smoothing", 0)
    has_one_label_a_row = input.ndim == 2 and target.dtype == torch.long and target.shape == input.shape[:1]
    if not (is_plain and has_one_label_a_row) or any(value is not None for value in rest.values()):
        return NotImplemented
    projection, (hidden, scale, cap) = input.recipe.projection, input.recipe.form
    if not math.isclose(scale := scale * (cap or 1), 1):
        hidden = hidden * scale
    dtype = torch.float32 if torch.is_autocast_enabled(kind := hidden.device.type) else input.dtype
    divisor = None if reduction == "mean" else 1
    with torch.autocast(kind, enabled=False):
        loss = projection.loss(
            hidden, projection.weight, target, ignore_index=ignore_index, softcap=cap, divisor=divisor
        )
    projection.keep()
    if loss is None:
        return NotImplemented
    projection.is_fused = True

    def plain(logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.to(dtype), target, ignore_index=ignore_index, reduction=reduction)

    return _Route.apply(input.recipe, plain, loss, projection.hidden, projection.weight).to(dtype)  # type: ignore[no-untyped-call]

"""A language model's output layer, in a call that also computes the loss."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernelgate.kernels import linear_cross_entropy
from kernelgate.models import arithmetic, logits, patching
from kernelgate.models.gates import Gates
from kernelgate.models.isolation import Unrecognised
from kernelgate.models.recognition import Swap

_LABELS = ("labels", "label", "targets", "target", "y")
_PLAIN = (torch.Tensor, nn.Parameter)


def output_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, each linear layer with an output for every word of an embedding, and the module that holds it."""
    words = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    found = {}
    for name, owner in model.named_modules():
        is_around = not hasattr(owner, "in_features") and any(isinstance(one, nn.Embedding) for one in owner.modules())
        for child_name, child in owner.named_children() if is_around else ():
            if getattr(child, "out_features", None) in words:
                found[f"{name}.{child_name}".lstrip(".")] = owner
    return found


def swap(head: nn.Module, owner: nn.Module, gates: Gates, give_up: Callable[[str], None]) -> Swap:
    """`give_up` hears if a call shows that the loss isn't one that the op computes."""
    names = list(inspect.signature(type(owner).forward).parameters)[1:]
    if (labels := next((name for name in _LABELS if name in names), None)) is None:
        raise Unrecognised("the model takes no labels, so its loss is computed elsewhere")
    if type(head).forward is not nn.Linear.forward or patching.is_replaced(head, "forward"):
        raise Unrecognised("it isn't a plain linear layer")
    if head.bias is not None:
        raise Unrecognised("it has a bias")
    _try_loss_function(owner)
    gate, position, call = gates[linear_cross_entropy], names.index(labels), threading.local()

    def with_labels(own: patching.Method, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (args[position] if position < len(args) else kwargs.get(labels)) is None or not gate.is_open():
            return own(owner, *args, **kwargs)
        outer, call.made = getattr(call, "made", None), []
        try:
            result = own(owner, *args, **kwargs)
            for projection in call.made:
                if projection.is_read and not projection.is_fused and projection.reader != "cross_entropy":
                    give_up(f"the model gives its logits to {projection.reader}, and not just to a cross-entropy")
            return result
        finally:
            made, call.made = call.made, outer
            for projection in made:
                projection.keep()

    def project(own: patching.Method, head: nn.Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = getattr(call, "made", None)
        if made is None or len(args) != 1 or not _has_winner(head, args[0]):
            return own(head, *args, **kwargs)
        is_own = type(head.weight) is nn.Parameter  # a sharding wrapper's view may lose its memory after this call
        made.append(logits.Projection(args[0], head.weight, gate.serve, borrow=is_own))
        return made[-1].logits()

    patches = [patching.wrap(owner, "forward", with_labels), patching.wrap(head, "forward", project)]
    return Swap((linear_cross_entropy.name,), patches)


def _has_winner(head: nn.Linear, hidden: Any) -> bool:
    if type(hidden) is not torch.Tensor or type(head.weight) not in _PLAIN or head.bias is not None:
        return False
    if patching.is_hooked(head) or torch._C._are_functorch_transforms_active() or hidden.dtype not in arithmetic.DTYPES:
        return False
    labels = hidden.new_empty(hidden.shape[:-1], dtype=torch.long)
    return linear_cross_entropy.serving(hidden, head.weight, labels) is not None


def _try_loss_function(owner: nn.Module) -> None:
    """One that the program gave a transformers model can be tried now. Any other loss shows in the first call."""
    if (function := vars(owner).get("_loss_function")) is None:
        return
    projection = logits.Projection(arithmetic.random(2, 3, 4), arithmetic.random(5, 4), linear_cross_entropy.baseline)
    try:
        function(logits=projection.logits(), labels=torch.zeros(2, 3, dtype=torch.long, device="cpu"), vocab_size=5)
    except Exception as error:
        raise Unrecognised(f"on a test input its loss function raises {type(error).__name__}") from error
    if projection.is_read or not projection.is_fused:
        raise Unrecognised("its loss isn't a plain cross-entropy")

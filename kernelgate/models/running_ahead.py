"""`generate`'s loop, queueing each step while the GPU is still at the one before.

It usually waits after each token to learn whether the text has ended, and the GPU is then idle while the host prepares
the next step. transformers can read that answer a step late and drop the extra token, but does so only on Apple's GPUs.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernelgate.models import patching, rebinding
from kernelgate.models.isolation import Unrecognised

_LATE_CHECK = "DeferredStopCheck"
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")  # they would see the extra token
_WITHHELD = ("tokenizer", "synced_gpus")  # by `generate`, from a loop that it is given


class Loop(functools.partial[Any]):
    """transformers' own, to be given as `custom_generate`."""


def arguments(model: Any, kwargs: dict[str, Any]) -> dict[str, Loop]:
    """To add to a `generate` call whose cache is ours. There are none if the program could notice the extra step."""
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    is_usual = type(model).generate is mixin.generate and not patching.is_replaced_by_others(model, "generate")
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    is_plain = not any(kwargs.get(name) for name in _CALLBACKS) and all(kwargs.get(name) is None for name in _WITHHELD)
    if not (is_usual and is_alone and is_plain and _is_current(model.device)) or is_watched(model):
        return {}
    loop = _late_loop(type(model)._sample)
    return {"custom_generate": Loop(loop, streamer=kwargs.get("streamer"))} if loop else {}


def is_watched(model: nn.Module) -> bool:
    return any(map(patching.is_hooked, model.modules()))


def _is_current(device: torch.device, *_: object, **__: object) -> bool:
    """The late check's events are recorded on the current GPU."""
    return device.type == "cuda" and device.index == torch.cuda.current_device()


@functools.cache
def _late_loop(loop: Callable[..., Any]) -> Callable[..., Any] | None:
    """None for a release, or a model's own loop, that has no late check."""
    if check := rebinding.globals_used(loop).get(_LATE_CHECK):
        with contextlib.suppress(Unrecognised):
            on_gpus = type(_LATE_CHECK, (check,), {"is_supported": staticmethod(_is_current)})
            return rebinding.rebound(loop, {_LATE_CHECK: on_gpus})
    return None

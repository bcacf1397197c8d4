"""Sampling in transformers' `generate`: one draw in place of the temperature, top-k and top-p warpers."""

import sys
import threading
from typing import Any

import torch
from torch import nn

from kernelgate.kernels import sample
from kernelgate.models import patching, running_ahead
from kernelgate.models.gates import Gate, Gates
from kernelgate.models.recognition import Swap

_WARPERS = {"top_p": "TopPLogitsWarper", "top_k": "TopKLogitsWarper", "temperature": "TemperatureLogitsWarper"}
_PROCESSORS = "_get_logits_processor"


def can_generate(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ()))


def is_plain_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `generate` runs its own loop, with one model."""
    is_own_loop = isinstance(kwargs.get("custom_generate"), running_ahead.Loop | None)
    return len(args) <= 2 and kwargs.get("assistant_model") is None and is_own_loop


def swap(module: nn.Module, gates: Gates) -> Swap | None:
    if not can_generate(module) or not hasattr(module, _PROCESSORS):
        return None
    gate, call = gates[sample], threading.local()

    def generate(own: patching.Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call.is_plain = is_plain_call(args, kwargs)
        try:
            return own(module, *args, **kwargs)
        finally:
            call.is_plain = False

    def processors(own: patching.Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found, config = own(module, *args, **kwargs), args[0] if args else kwargs["generation_config"]
        # Scores that the program asks for, beams and an assistant all need the whole distribution.
        only_draws = config.get_generation_mode() == "sample" and not (config.output_scores or config.is_assistant)
        if getattr(call, "is_plain", False) and only_draws:
            found.append(_Draw(found, gate))
        return found

    patches = [patching.wrap(module, "generate", generate), patching.wrap(module, _PROCESSORS, processors)]
    return Swap((sample.name,), patches)


class _Draw:
    """Takes the warpers off the end of the list. Its scores leave `generate` only the drawn token to pick."""

    def __init__(self, processors: list[Any], gate: Gate) -> None:
        self._gate = gate
        self._warpers: list[Any] = []
        self._options: dict[str, Any] = {}
        for option, name in _WARPERS.items():
            last = processors[-1] if processors else None
            is_usual = (
                getattr(last, "filter_value", -torch.inf) == -torch.inf and getattr(last, "min_tokens_to_keep", 1) == 1
            )
            if type(last) is getattr(sys.modules["transformers.generation.logits_process"], name) and is_usual:
                self._warpers.insert(0, processors.pop())
                self._options[option] = getattr(last, option)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._warpers and self._gate.is_open():
            uniform = scores.new_empty(scores.shape[:-1], dtype=torch.float32)
            if (variant := sample.serving(scores, uniform, **self._options)) is not None:
                self._gate.served += 1
                token = variant(scores, uniform.uniform_(), **self._options).unsqueeze(-1)
                # It keeps its score, so that a NaN still stops `generate`.
                return torch.full_like(scores, -torch.inf).scatter_(-1, token, scores.gather(-1, token))
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        return scores

"""Whole-model choices: which can be tried here, which a model's flag names, and putting them in force."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelgate.flags import lookup, overrides
from kernelgate.models import blocks, decoding, experts, linears, mlps, patching, sampling
from kernelgate.models.model_identity import identity
from kernelgate.protocol import LAYERS

# Each choice's options, with the features that they need.
_NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "attention": {"sdpa": (), "cudnn": ("torch.cudnn_attention",)},
    "experts": {"eager": (), "batched_mm": (), "grouped_mm": ("torch.grouped_mm",), "permuted": ("torch.grouped_mm",)},
    "blocks": {"compiled": ("compile.inductor",)},
    "cache": {"graphed": ("graphs.capture",), "static": ("compile.inductor", "graphs.capture")},
    "linear": {"matmul": ()},
    LAYERS: {"off": ()},
}
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def offered(model: nn.Module) -> dict[str, list[str]]:
    """The options that fit this model, differ from what it has, and have their features on this stack."""
    device = _device(model)
    found = {
        choice: [option for option in options if _has_features(choice, option, device)]
        for choice, options in _fitting(model).items()
    }
    if not linears.has_winners():
        found.pop("linear", None)
    return {choice: options for choice, options in found.items() if options}


def features(model: nn.Module) -> list[str]:
    """Those whose probes decide what is offered."""
    options = ((choice, option) for choice, options in _fitting(model).items() for option in options)
    return sorted({name for choice, option in options for name in _NEEDS[choice][option]})


class Choices:
    """Those that are given, or else those of the model's flag. They follow overrides and reloads."""

    def __init__(self, model: nn.Module, given: Mapping[str, str] | None) -> None:
        self._model, self._given, self._flag = model, given, identity(model).flag
        self._fitting = _fitting(model) | {LAYERS: ["off"]}
        self._undo = contextlib.ExitStack()
        self._flags_version: object = None
        self.in_force: dict[str, str] = {}

    @staticmethod
    def check(given: Mapping[str, str] | None) -> None:
        for choice, option in (given or {}).items():
            if option not in _NEEDS.get(choice, ()):
                known = "; ".join(f"{name}: {', '.join(options)}" for name, options in _NEEDS.items())
                raise ValueError(f"{choice}={option} is no choice; there are {known}")

    def follow_flags(self) -> None:
        if self._flags_version is (version := lookup.version()):
            return
        self._flags_version = version
        wanted = {
            choice: option for choice, option in self._wanted().items() if option in self._fitting.get(choice, ())
        }
        if wanted != self.in_force:
            self.undo()
            for choice, option in wanted.items():
                if choice != LAYERS:
                    self._undo.enter_context(_SETTERS[choice](self._model, option))
            self.in_force = wanted

    def allow_layers(self) -> bool:
        return LAYERS not in self._wanted()

    def drop(self, choice: str) -> None:
        self._fitting.pop(choice, None)
        self._flags_version = None

    def undo(self) -> None:
        self._undo.close()
        self.in_force = {}

    def _wanted(self) -> Mapping[str, str]:
        names, device = (self._flag, overrides.short_name(self._flag)), _device(self._model)
        if lookup.overridden(*names) is False:
            # `all=off` reaches the layers through their ops, where an inner override may make an exception.
            named = [{key: value for key, value in one.items() if key != overrides.ALL} for one in lookup.layers()]
            return {LAYERS: "off"} if overrides.find(named, *names) is False else {}
        if self._given is not None:
            return self._given
        stacks = lookup.stacks_at(device)[0]
        if len(stacks) != 1:
            return {}
        value = None if stacks[0].found.absent else stacks[0].value(self._flag)
        if not isinstance(value, dict):
            return {LAYERS: "off"} if stacks[0].is_pinned(self._flag) else {}
        return {choice: option for choice, option in value.items() if _has_features(choice, option, device)}


def _has_features(choice: str, option: str, device: torch.device | None) -> bool:
    stacks = lookup.stacks_at(device)[0]
    needs = _NEEDS.get(choice, {}).get(option, ())
    if any(stack.found.absent for stack in stacks):  # asking a stack that was never checked would warn
        return all(lookup.overridden(one) for one in needs)
    return all(lookup.enabled(one, device) for one in needs)


def _device(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)


def _fitting(model: nn.Module) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"blocks": ["compiled"] if blocks.find(model) else []}
    if (pretrained := pretrained_in(model)) is None:
        return found
    config = pretrained.config
    found["attention"] = ["cudnn"] if config._attn_implementation == "sdpa" else []
    # transformers' SDPA function drops the soft cap, which only some weights would show.
    has_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    if (
        config._attn_implementation == "eager"
        and pretrained._supports_sdpa
        and not (has_cap or config.output_attentions)
    ):
        found["attention"] = ["sdpa"]
    if any(map(mlps.holds_experts, model.modules())):
        found["experts"] = [one for one in _NEEDS["experts"] if one != config._experts_implementation]
    if sampling.can_generate(pretrained) and pretrained._can_compile_fullgraph:
        found["cache"] = list(_NEEDS["cache"])
        found["linear"] = ["matmul"] if linears.find(model) else []
    return found


def pretrained_in(model: nn.Module) -> Any:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((module for module in model.modules() if isinstance(module, kind)), None)


@contextlib.contextmanager
def _attention(model: nn.Module, option: str) -> Iterator[None]:
    pretrained = pretrained_in(model)
    if option == "sdpa":
        pretrained.set_attn_implementation("sdpa")
        yield
        pretrained.set_attn_implementation("eager")
        return

    def cudnn_first(own: patching.Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
            return own(module, *args, **kwargs)

    # On each layer, so that it holds when checkpointing runs one again.
    layers = [module for module in model.modules() if hasattr(module, "is_causal")]
    with patching.kept([patching.wrap(layer, "forward", cudnn_first) for layer in layers]):
        yield


def _experts(model: nn.Module, option: str) -> contextlib.AbstractContextManager[None]:
    return experts.implementation(pretrained_in(model), option)


def _compiled_blocks(model: nn.Module, option: str) -> contextlib.AbstractContextManager[None]:
    free = [block for block in blocks.find(model) if not patching.is_replaced(block, "forward")]
    return patching.kept([blocks.compiled(block) for block in free])


def _static_cache(model: nn.Module, option: str) -> contextlib.AbstractContextManager[None]:
    return patching.kept(decoding.static_cache(pretrained_in(model), graphed=option == "graphed"))


def _linear(model: nn.Module, option: str) -> contextlib.AbstractContextManager[None]:
    free = [layer for layer in linears.find(model) if not patching.is_replaced(layer, "forward")]
    return patching.kept([linears.served(layer) for layer in free])


_SETTERS: dict[str, Callable[[nn.Module, str], contextlib.AbstractContextManager[None]]] = {
    "attention": _attention,
    "experts": _experts,
    "blocks": _compiled_blocks,
    "cache": _static_cache,
    "linear": _linear,
}

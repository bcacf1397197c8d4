"""Attention modules. A copy of the module's own forward runs, which finds `rope` and `attention` among its globals."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kernelgate.kernels import attention, rope
from kernelgate.models import masks, patching, rebinding, rotary
from kernelgate.models.gates import Gate, Gates
from kernelgate.models.isolation import Unrecognised
from kernelgate.models.recognition import Known, Swap

_SDPA = "scaled_dot_product_attention"
_WAYS_TO_SDPA = {functional: _SDPA, nn: f"functional.{_SDPA}", torch: f"nn.functional.{_SDPA}"}
_TRANSFORMERS_SDPA = "transformers.integrations.sdpa_attention"


def swap(module: nn.Module, gates: Gates, known: Known) -> Swap | None:
    forward = type(module).forward
    if (forward, gates[rope]) not in known.functions:
        known.functions[forward, gates[rope]] = _replacements(forward, gates, known)
    replaced, ops, why = known.functions[forward, gates[rope]]
    if not replaced:
        if why:
            raise Unrecognised(why)
        return None
    if patching.is_replaced(module, "forward"):
        raise Unrecognised("something else has replaced its forward")
    copy, used = rebinding.rebound(forward, replaced), rebinding.globals_used(forward)
    names, originals = inspect.unwrap(forward).__globals__, [(name, used[name]) for name in replaced]
    mine = [gates[op] for op in ops]

    def serve(own: patching.Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(Gate.has_work, mine)) and all(names.get(name) is value for name, value in originals):
            return copy(module, *args, **kwargs)
        for gate in mine:
            gate.calls += 1
        return own(module, *args, **kwargs)

    return Swap(tuple(op.name for op in ops), [patching.wrap(module, "forward", serve)], why)


def _replacements(forward: Any, gates: Gates, known: Known) -> tuple[dict[str, object], list[Any], str]:
    """The globals to replace, the ops that they call, and why a function that seems to rotate isn't among them."""
    rotations: dict[str, object] = {}
    why = ""
    for name, value in rebinding.globals_used(forward).items():
        try:
            if rotary.may_be_one(function := rotary.unwrapped(value)):
                rotations[name] = rotary.serving(value, rotary.recognise(function), gates[rope])
            elif inspect.isfunction(function) and _sounds_rotary(name):
                why = f"{name} isn't served: it doesn't take q, k and two tables"
        except Unrecognised as error:
            why = str(error) if _sounds_rotary(name) else why
    attending = _ways_to_sdpa(forward, functools.partial(_sdpa, gates[attention]))
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", ())
    for name, value in rebinding.globals_used(forward).items():
        if isinstance(value, registry) and _TRANSFORMERS_SDPA in sys.modules:
            attending[name] = _Registry(value, gates[attention])
    return rotations | attending, [rope] * bool(rotations) + [attention] * bool(attending), "" if rotations else why


def _sounds_rotary(name: str) -> bool:
    return "rotary" in name or "rope" in name.split("_")


def _ways_to_sdpa(function: Any, replacement: Callable[..., Any]) -> dict[str, object]:
    used = rebinding.globals_used(function)
    found: dict[str, object] = {
        name: replacement for name, value in used.items() if value is getattr(functional, _SDPA)
    }
    if used and _SDPA in rebinding.names_in(inspect.unwrap(function).__code__):
        for name, value in used.items():
            if isinstance(value, ModuleType) and value in _WAYS_TO_SDPA:
                found[name] = rebinding.module_with(value, _WAYS_TO_SDPA[value], replacement)
    return found


def _sdpa(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    call = _as_attention(*args, **kwargs) if gate.is_open() else None
    result = None if call is None else gate.serve(*call[0], **call[1])
    return getattr(functional, _SDPA)(*args, **kwargs) if result is None else result


def _as_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: object,
) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
    """The call of `attention` that computes the same as this one of torch's, if there is one."""
    if unknown or dropout_p or any(type(one) is not Tensor or one.ndim != 4 for one in (query, key, value)):
        return None
    # With fewer queries than keys, torch stands the first query at the first key, and the op the last at the last.
    if (is_causal and query.shape[2] != key.shape[2]) or (query.shape[1] != key.shape[1] and not enable_gqa):
        return None
    if attn_mask is None:
        return (query, key, value), {"causal": bool(is_causal), "scale": scale}
    if is_causal or type(attn_mask) is not Tensor or attn_mask.dtype != torch.bool:
        return None
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if attn_mask.shape == (batch, 1, 1, keys):
        return (query, key, value), {"scale": scale, "key_mask": attn_mask[:, 0, 0]}
    is_square = queries == keys and attn_mask.shape in ((batch, 1, keys, keys), (1, 1, keys, keys))
    options = masks.options(attn_mask) if is_square and attn_mask.device == query.device else None
    return None if options is None else ((query, key, value), {"scale": scale, **options})


class _Registry:
    """transformers' attention functions, with a copy of its SDPA one."""

    def __init__(self, real: Any, gate: Gate) -> None:
        self._real, self._gate = real, gate
        self._theirs = sys.modules[_TRANSFORMERS_SDPA].sdpa_attention_forward
        replaced = _ways_to_sdpa(self._theirs, functools.partial(_sdpa, gate))
        self._copy = rebinding.rebound(self._theirs, replaced)
        # Given a mask, it would repeat K and V for each head of a group, which the op doesn't need.
        self._grouped = rebinding.rebound(self._theirs, replaced | {"use_gqa_in_sdpa": lambda *_: True})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __contains__(self, name: object) -> bool:
        return name in self._real

    def __getitem__(self, name: str) -> Any:
        return self._ours(self._real[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self._real.get_interface(*args, **kwargs))

    def _ours(self, function: Any) -> Any:
        return self._attend if function is self._theirs else function

    def _attend(self, /, *args: Any, **kwargs: Any) -> Any:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        if mask is not None and len(args) >= 4 and self._gate.has_work():
            (q, k, v), dropout = args[1:4], kwargs.get("dropout", 0.0)
            call = _as_attention(q, k, v, mask, dropout, scale=kwargs.get("scaling"), enable_gqa=True)
            if call is not None and attention.serving(*call[0], **call[1]) is not None:
                return self._grouped(*args, **kwargs)
        return self._copy(*args, **kwargs)

"""`kernelgate run`: each model gets its flags at its first call."""

import atexit
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.nn import Module

from kernelgate.flags import lookup, ops, overrides
from kernelgate.protocol import LAYERS

if TYPE_CHECKING:
    from kernelgate.models import Applied

_ADVICE = "run `kernelgate tune` on this command"


class Applying:
    """`tell` takes the reason why this process has gained nothing, or an empty one."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._why: str | None = None
        self._open: list[tuple[weakref.ref[Applied], str]] = []  # whether these gain shows only in their calls
        atexit.register(self._conclude)

    def found(self, model: Module, entry: Module, method: str) -> None:
        if why := _nothing_is_on(model):
            self._note(why)  # without importing the kernels
            return
        from kernelgate import models

        flag, label = models.identity(model)
        if why := _why_not(model, flag, label):
            self._note(why)
            return
        applied = models.apply(model)
        if applied.choices.keys() - {LAYERS}:
            self._note("")
            return
        why = f"no variant has won for the calls of {label}; {_ADVICE}"
        if applied.choices:
            why = f"the flag {flag} keeps the model's layers on their own code"
        self._open.append((weakref.ref(applied), why))
        self._tell("")

    def failed(self, error: Exception) -> None:
        self._note(f"the model couldn't be served: {type(error).__name__}: {error}"[:400])

    def _note(self, why: str) -> None:
        if self._why is None or not why:
            self._why = why
        self._tell("" if self._open else self._why)

    def _conclude(self) -> None:
        """A model that is gone can't be asked, and then nothing is said."""
        left = [(reference(), why) for reference, why in self._open]
        if left and all(applied and not any(n for _, n in applied.calls().values()) for applied, _ in left):
            self._tell(left[0][1] if self._why is None else self._why)


def _nothing_is_on(model: Module) -> str:
    if ops.is_recording() or any(isinstance(one, str) for layer in lookup.layers() for one in layer.values()):
        return ""
    if lookup.layers()[0].get(overrides.ALL) is False and len(lookup.layers()[0]) == 1:
        return f"KERNELGATE_OVERRIDE is {os.environ['KERNELGATE_OVERRIDE']}"
    stacks = lookup.stacks_at(next(model.parameters()).device)[0]
    if broken := next((stack.found.problem for stack in stacks if not stack.found.absent), ""):
        return broken
    if any(basis.get("pinned") for stack in stacks for basis in stack.found.entry["basis"].values()):
        return ""  # that may be the reason
    if any(isinstance(value, dict) and value for stack in stacks for value in stack.found.entry["flags"].values()):
        return ""
    return f"no variant or choice has won on this stack; {_ADVICE}"


def _why_not(model: Module, flag: str, label: str) -> str:
    """A stale flag may have been keeping the layers off, so the model is left alone."""
    for stack in lookup.stacks_at(next(model.parameters()).device)[0]:
        if stack.is_pinned(flag) and not stack.version(flag)[0]:
            return f"the flag {flag} is pinned to its baseline"
        if stack.version(flag)[0] and (changed := stack.changed(flag)):
            return f"{changed} changed since {label} was tuned; {_ADVICE}"
    return ""

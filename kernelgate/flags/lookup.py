"""Flag lookups. A warm one is a dictionary read; all the work is on the first."""

from __future__ import annotations

import os
import warnings
from _thread import RLock  # threading's own, without its import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from kernelgate.flags import environment, overrides
from kernelgate.flags.overrides import Layer, Setting

if TYPE_CHECKING:
    from kernelgate.flags.ops import Op
    from kernelgate.flags.table import StackTable, Table

F = TypeVar("F", bound=Callable[..., Any])


class FlagsWarning(UserWarning):
    """Flags or overrides couldn't be used, so baselines run."""


class _State:
    def __init__(self) -> None:
        # Held while an answer is worked out and remembered, so that none outlives a change of flags.
        self.lock = RLock()
        self.table: Table | None = None
        self.environment: Layer | None = None
        self.layers: list[Layer] = []
        self.warned: set[str] = set()


state = _State()
registry: dict[str, Op[..., Any]] = {}
_everywhere: dict[str, bool] = {}
_by_device: dict[object, dict[str, bool]] = {}
_allowed: dict[tuple[str, str, object], str] = {}

if hasattr(os, "register_at_fork"):  # another thread may hold the lock at the moment of a fork
    os.register_at_fork(after_in_child=lambda: setattr(state, "lock", RLock()))


def constant_when_compiled(function: F) -> F:
    """torch.compiler.assume_constant_result, without importing torch: run it while tracing, and keep the value."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def enabled(name: str, device: object = None) -> bool:
    """Whether a feature is on at `device`: a torch.device, a string such as "cuda:1", or a GPU's index.

    With no device, whether it is on for every visible GPU. An unknown name is off. For an op's name, whether any
    variant of it has been promoted.
    """
    try:
        if device is None:
            return _everywhere[name]
        return _by_device[device][name]
    except KeyError:
        pass
    with state.lock:
        value, final = _enabled(name, device)
        if final:
            (_everywhere if device is None else _by_device.setdefault(device, {}))[name] = value
        return value


@contextmanager
def override(settings: Mapping[str, Setting]) -> Iterator[None]:
    """Force flags in the whole process for the length of a `with` block.

    A feature takes True or False, and an op a variant's name or "baseline". A name may be a pattern, as `cluster.*`.
    """
    layer = overrides.layer(settings)
    for name, setting in layer.items():
        if isinstance(setting, str) and (problem := _cannot_force(name, setting)):
            raise ValueError(problem)
    with state.lock:
        state.layers.append(layer)
        forget()
    try:
        yield
    finally:
        with state.lock:
            state.layers[:] = [other for other in state.layers if other is not layer]
            forget()


def reload() -> None:
    """Read the flags file and KERNELGATE_OVERRIDE again. Graphs already compiled or captured keep their choices."""
    with state.lock:
        state.table = state.environment = None
        state.warned.clear()
        forget()


def digest(device: object = None) -> str:
    """A short hash of the flags that are active at `device`. Processes that get the same one choose alike.

    `device` is as for `enabled`. It covers pins, overrides and fallbacks, and leaves out flags that are stale.
    """
    from kernelgate.flags import active

    with state.lock:
        return active.digest(device)


def ranking(op: Op[..., Any], bucket: str, device: object) -> list[str]:
    """The variants that may run for a bucket, best first."""
    with state.lock:
        if (forced := _forced(op)) is not None:
            return forced
        stacks, _ = stacks_at(device)
        names = stacks[0].ranking(op.name, bucket) if len(stacks) == 1 else []
        return [
            name
            for name in names
            if name in op.variants and all(_enabled(feature, device)[0] for feature in op.variants[name].requires)
        ]


@constant_when_compiled
def allowed(op_name: str, names: str, device: object) -> str:
    """As `Op.allowed`, with spaces between the names. A caller may ask before every launch, so it is remembered."""
    try:
        return _allowed[op_name, names, device]
    except KeyError:
        pass
    with state.lock:
        found, final = _forced(op := registry[op_name]), True
        if found is None:
            stacks, final = stacks_at(device)
            failed = {name for stack in stacks for name in stack.failed(op_name)}
            found = _best_supported(op, [name for name in names.split() if name not in failed], device)
        if final:
            _allowed[op_name, names, device] = " ".join(found)
        return " ".join(found)


@constant_when_compiled
def refused(feature: str, device: object) -> bool:
    """Whether a feature is known to be off. One that was never probed is neither enabled nor refused."""
    with state.lock:
        if (setting := overridden(feature)) is not None:
            return setting is not True
        return any(stack.found.entry["flags"].get(feature) is False for stack in stacks_at(device)[0])


def forget() -> None:
    _everywhere.clear()
    _by_device.clear()
    _allowed.clear()
    for op in registry.values():
        op.memo.clear()


def warn(message: str, topic: str) -> None:
    if topic not in state.warned:
        state.warned.add(topic)
        warnings.warn_explicit(message, FlagsWarning, "kernelgate", 0)  # no line of the caller's is to blame


def _best_supported(op: Op[..., Any], names: list[str], device: object) -> list[str]:
    """Where nothing is known yet, the variant that needs least comes first."""

    def risk(name: str) -> tuple[int, int]:
        needs = op.variants[name].requires
        return sum(not _enabled(feature, device)[0] for feature in needs), -len(needs)

    return sorted((n for n in names if not any(refused(f, device) for f in op.variants[n].requires)), key=risk)


def _forced(op: Op[..., Any]) -> list[str] | None:
    """The variants that overrides leave, if they have a say."""
    short = overrides.short_name(op.name)
    setting = overridden(op.name, short)
    if not isinstance(setting, str):
        return [] if setting is False else None
    if problem := _cannot_force(op.name if overridden(op.name) == setting else short, setting):
        warn(f"KERNELGATE_OVERRIDE: {problem}", topic=op.name)
        return []
    return [] if any(overridden(feature) is False for feature in op.variants[setting].requires) else [setting]


def _enabled(name: str, device: object) -> tuple[bool, bool]:
    ops = overrides.matching(name, registry)
    full = ops[0] if len(ops) == 1 else name
    setting = overridden(full, overrides.short_name(full) if ops else None)
    if isinstance(setting, str) and not ops:
        warn(f"{name} is taken as off: a feature is overridden with on or off, not {setting!r}", topic=name)
        return False, True
    if setting is not None and not (ops and setting is True):
        return bool(setting), True
    stacks, final = stacks_at(device)
    return bool(stacks) and all(stack.value(full) for stack in stacks), final


def _cannot_force(name: str, variant: str) -> str | None:
    ops = overrides.matching(name, registry)
    if len(ops) > 1:
        return f"{name} may mean {' or '.join(ops)}; give the full name"
    if ops and variant not in (known := registry[ops[0]].variants):
        return f"{ops[0]} has no variant {variant!r}; it has {', '.join([overrides.BASELINE, *known])}"
    return None


def overridden(name: str, short: str | None = None) -> Setting | None:
    return overrides.find(layers(), name, short)


def layers() -> list[Layer]:
    """KERNELGATE_OVERRIDE, and then each open `override`."""
    if state.environment is None:
        state.environment, problems = overrides.parse(os.environ.get("KERNELGATE_OVERRIDE", ""))
        for problem in (*problems, *environment.misspelt()):
            warn(problem, topic=problem)
    return [state.environment, *state.layers]


def stacks_at(device: object) -> tuple[list[StackTable], bool]:
    if state.table is None:
        from kernelgate.flags.table import Table  # json, hashlib and NVML stay out of `import kernelgate`

        state.table = Table(lambda problem: warn(f"{problem}. Baselines run until `kernelgate check`.", topic="file"))
        _check_override(state.table)
    return state.table.stacks(device)


def _check_override(table: Table) -> None:
    if settings := layers()[0]:
        flags = {name: value for stack in table.stacks(None)[0] for name, value in stack.found.entry["flags"].items()}
        ops = [*registry, *(name for name, value in flags.items() if isinstance(value, dict))]
        for problem in overrides.misspelt(settings, [*flags, *ops, *map(overrides.short_name, ops)]):
            warn(problem, topic=problem)

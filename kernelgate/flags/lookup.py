"""Flag lookups. A warm one is a dictionary read; all the work is on the first.

That work imports modules, warns and runs an op's own functions, so no lock is held meanwhile. It takes its cache
before it starts, and a change of flags replaces every cache. An answer that a change overtook goes to a discarded one.
"""

from __future__ import annotations

import os
import warnings
from _thread import allocate_lock  # threading's own, without its import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernelgate.flags import environment, graphs, known_ops, overrides
from kernelgate.flags.known_ops import KnownOp
from kernelgate.flags.overrides import Layer, Setting
from kernelgate.flags.tracing import constant_when_compiled

if TYPE_CHECKING:
    from kernelgate.flags.table import StackTable, Table


class FlagsWarning(UserWarning):
    """Flags or overrides couldn't be used, so baselines run."""


class _Loaded:
    """What has been read since the last `reload`."""

    def __init__(self) -> None:
        self.table: Table | None = None
        self.environment: Layer | None = None
        self.warned: dict[str, object] = {}


class _State:
    def __init__(self) -> None:
        self.loaded = _Loaded()
        self.layers: list[Layer] = []
        self.make_lock()

    def make_lock(self) -> None:
        self.layers_lock = allocate_lock()


state = _State()
registry, ops = known_ops.by_name, known_ops.by_id
_everywhere: dict[str, bool] = {}
_by_device: dict[object, dict[str, bool]] = {}
_or_on: dict[object, dict[str, bool]] = {}  # by device, for callers whose default is True
_or_off: dict[object, dict[str, bool]] = {}  # and False
_allowed: dict[tuple[str, str, object], str] = {}

if hasattr(os, "register_at_fork"):  # another thread may hold the lock at the moment of a fork
    os.register_at_fork(after_in_child=state.make_lock)


@constant_when_compiled
def enabled(name: str, device: object = None, default: bool | None = None) -> bool:
    """Whether a feature is on at `device`: a torch.device, a string such as "cuda:1", or a GPU's index.

    With no device, whether it is on for every visible GPU. For an op's name, whether any variant of it has been
    promoted. It gives `default` where there is no answer: no flags, no probe result, a stale flag, or `all=off`.
    """
    # Keep this free of local variables: each costs time on every call.
    try:
        if default is None:
            if device is None:
                return _everywhere[name]
            return _by_device[device][name]
        return (_or_on if default else _or_off)[device][name]
    except KeyError:
        pass
    return _first_lookup(name, device, default)


# CPython has no fast path for a function with a keyword-only parameter, so only the signature says that it is one.
# None stands for a default that wasn't given, since no other value is as quick to test for.
enabled.__text_signature__ = "(name, device=None, *, default=False)"  # type: ignore[attr-defined]


def _first_lookup(name: str, device: object, default: bool | None) -> bool:
    answer: bool | None
    if default is None:
        known = _everywhere if device is None else _by_device.setdefault(device, {})
        answer, final = _enabled(name, device)
    else:
        known = (_or_on if default else _or_off).setdefault(device, {})
        answer, final = _answer(name, device)
    on = bool(default) if answer is None else answer
    if final:
        known[name] = on
    return on


@contextmanager
def override(settings: Mapping[str, Setting]) -> Iterator[None]:
    """Force flags in the whole process for the length of a `with` block.

    A feature takes True or False, and an op a variant's name or "baseline". A name may be a pattern, as `cluster.*`.
    """
    layer = overrides.layer(settings)
    for name, setting in layer.items():
        if isinstance(setting, str) and (problem := _cannot_force(name, setting)):
            raise ValueError(problem)
    with state.layers_lock:
        state.layers = [*state.layers, layer]
    forget()
    try:
        yield
    finally:
        with state.layers_lock:
            state.layers = [other for other in state.layers if other is not layer]
        forget()


def reload() -> None:
    """Read the flags file and KERNELGATE_OVERRIDE again. Graphs already compiled or captured keep their choices."""
    state.loaded = _Loaded()
    forget()


def ranking(op: KnownOp, bucket: str, device: object) -> list[str]:
    """The variants that won a bucket and may run, best first."""
    stacks, _ = stacks_at(device)
    names = stacks[0].ranking(op.name, bucket) if len(stacks) == 1 else []
    for name, release in stacks[0].outdated(op.name).items() if names else ():
        if name == names[0]:
            problem = f"variants that were checked with {release} don't run, since that is no longer installed"
            warn(f"{problem}. Their runners-up do until `kernelgate check`.", topic=release)
        names = [other for other in names if other != name]
    return [
        name
        for name in names
        if name in op.variants and all(_enabled(feature, device)[0] for feature in op.variants[name].requires)
    ]


def winner(op: KnownOp, bucket: str, device: object) -> str | None:
    """What the flag has under this name, whether or not it may run."""
    stacks, _ = stacks_at(device)
    return next(iter(stacks[0].ranking(op.name, bucket)), None) if len(stacks) == 1 else None


def has_graph_entries(op: KnownOp) -> bool:
    """On any of this machine's stacks, as far as this process has had to read them. It warns of nothing."""
    stacks = state.loaded.table.stacks(None)[0] if state.loaded.table else []
    return any(op.name in stack.with_graph_entries for stack in stacks)


def limit(op: KnownOp, bucket: str, variant: str, device: object) -> int | None:
    """The most elements that a tensor argument may have, if a variant wasn't checked to the top of its bucket."""
    limits = (stack.limit(op.name, bucket, variant) for stack in stacks_at(device)[0])
    return min((most for most in limits if most is not None), default=None)


def is_first_order(op: KnownOp, variant: str) -> bool:
    """Whether a check on any of this machine's stacks found its second derivative silently wrong."""
    return any(variant in stack.first_order(op.name) for device in ("cpu", None) for stack in stacks_at(device)[0])


def autocast_casts(op: KnownOp, device: object) -> dict[str, dict[str, list[str]]]:
    stacks, _ = stacks_at(device)
    return stacks[0].autocast_casts(op.name) if len(stacks) == 1 else {}


def won_buckets(op: KnownOp, device: object) -> list[str]:
    """The buckets that have a winner for eager calls on any stack at `device`."""
    flags = [stack.value(op.name) for stack in stacks_at(device)[0]]
    return [bucket for flag in flags if isinstance(flag, dict) for bucket in flag if not graphs.is_entry(bucket)]


@constant_when_compiled
def allowed(op_id: str, names: str, device: object) -> str:
    """As `Op.allowed`, with spaces between the names. A caller may ask before every launch, so it is remembered."""
    known = _allowed
    try:
        return known[op_id, names, device]
    except KeyError:
        pass
    found, final = forced(op := ops[op_id]), True
    if found is None:
        stacks, final = stacks_at(device)
        failed = {name for stack in stacks for name in stack.failed(op.name)}
        wanted = [] if any(stack.is_pinned(op.name) for stack in stacks) else names.split()
        found = _best_supported(op, [name for name in wanted if name not in failed], device)
    found = [name for name in found if name not in op.stopped]
    if final:
        known[op_id, names, device] = " ".join(found)
    return " ".join(found)


@constant_when_compiled
def refused(feature: str, device: object) -> bool:
    """Whether a feature is known to be off. One that was never probed is neither enabled nor refused."""
    if (setting := overridden(feature)) is not None:
        return setting is not True
    entries = [stack.found.entry for stack in stacks_at(device)[0]]
    return any(e["flags"].get(feature) is False or "unanswered" in e["basis"].get(feature, {}) for e in entries)


def forget() -> None:
    """Called after every change. The ops' memos go last, since what they hold is worked out from the other caches."""
    global _everywhere, _by_device, _or_on, _or_off, _allowed
    _everywhere, _by_device, _or_on, _or_off, _allowed = {}, {}, {}, {}, {}
    for reference in ops.valuerefs():
        if (op := reference()) is not None:
            op.memo = {}


known_ops.on_new_code.append(forget)


def version() -> object:
    """An object that every change of flags replaces."""
    return _allowed


def warn(message: str, topic: str) -> None:
    if state.loaded.warned.setdefault(topic, mine := object()) is mine:
        warnings.warn_explicit(message, FlagsWarning, "kernelgate", 0)  # no line of the caller's is to blame


def _best_supported(op: KnownOp, names: list[str], device: object) -> list[str]:
    """Where nothing is known yet, the variant that needs least comes first."""

    def risk(name: str) -> tuple[int, int]:
        needs = op.variants[name].requires
        return sum(not _enabled(feature, device)[0] for feature in needs), -len(needs)

    return sorted((n for n in names if not any(refused(f, device) for f in op.variants[n].requires)), key=risk)


def forced(op: KnownOp) -> list[str] | None:
    """The variants that overrides leave, if they have a say."""
    short = overrides.short_name(op.name)
    setting = overridden(op.name, short)
    if not isinstance(setting, str):
        return [] if setting is False else None
    if problem := _cannot_force(op.name if overridden(op.name) == setting else short, setting):
        warn(f"KERNELGATE_OVERRIDE: {problem}", topic=op.name)
        return []
    if setting not in op.variants:  # only the op that replaced it has one of that name
        return []
    return [] if any(overridden(feature) is False for feature in op.variants[setting].requires) else [setting]


def _enabled(name: str, device: object) -> tuple[bool, bool]:
    """Whether a flag is on, and whether that may be remembered."""
    full, setting = _set_by_override(name, layers())
    if setting is not None:
        return setting, True
    stacks, final = stacks_at(device)
    return bool(stacks) and all(stack.value(full) for stack in stacks), final


def _answer(name: str, device: object) -> tuple[bool | None, bool]:
    """As `_enabled`, but None where nothing says on or off."""
    full, setting = _set_by_override(name, layers())
    if setting is False:
        named = [{key: value for key, value in layer.items() if key != overrides.ALL} for layer in layers()]
        return False if _set_by_override(name, named)[1] is False else None, True
    if setting:
        return True, True
    stacks, final = stacks_at(device)
    answers = {_answer_of(stack, full) for stack in stacks}
    return False if False in answers else True if answers == {True} else None, final


def _answer_of(stack: StackTable, name: str) -> bool | None:
    if stack.version(name)[0]:
        return True if stack.value(name) else None  # which is a stale flag
    if not stack.found.absent:
        stack.value(name)  # it warns of a file that can't be used
    return False if name in stack.found.entry["flags"] else None


def _set_by_override(name: str, layers: list[Layer]) -> tuple[str, bool | None]:
    """The flag's full name, and what these overrides set it to."""
    meant = overrides.matching(name, list(registry))
    full = meant[0] if len(meant) == 1 else name
    setting = overrides.find(layers, full, overrides.short_name(full) if meant else None)
    if isinstance(setting, str) and not meant:
        warn(f"{name} is taken as off: a feature is overridden with on or off, not {setting!r}", topic=name)
        return full, False
    return full, None if setting is None or (meant and setting is True) else bool(setting)


def _cannot_force(name: str, variant: str) -> str | None:
    meant = overrides.matching(name, list(registry))
    if len(meant) > 1:
        return f"{name} may mean {' or '.join(meant)}; give the full name"
    if meant and variant not in (known := registry[meant[0]].variants):
        return f"{meant[0]} has no variant {variant!r}; it has {', '.join([overrides.BASELINE, *known])}"
    return None


def overridden(name: str, short: str | None = None) -> Setting | None:
    return overrides.find(layers(), name, short)


def layers() -> list[Layer]:
    """KERNELGATE_OVERRIDE, and then each open `override`."""
    loaded = state.loaded
    if loaded.environment is None:
        loaded.environment, problems = overrides.parse(os.environ.get("KERNELGATE_OVERRIDE", ""))
        for problem in (*problems, *environment.misspelt()):
            warn(problem, topic=problem)
    return [loaded.environment, *state.layers]


def stacks_at(device: object) -> tuple[list[StackTable], bool]:
    loaded = state.loaded
    if loaded.table is None:
        from kernelgate.flags.table import Table  # json, hashlib and NVML stay out of `import kernelgate`

        table = Table(lambda problem: warn(f"{problem}. Baselines run until `kernelgate check`.", topic="file"))
        if loaded.table is None:  # else another thread was first, and has answered from its own
            loaded.table = table
            _check_override(table)
    return loaded.table.stacks(device)


def _check_override(table: Table) -> None:
    if settings := layers()[0]:
        flags = {name: value for stack in table.stacks(None)[0] for name, value in stack.found.entry["flags"].items()}
        names = [*registry, *(name for name, value in flags.items() if isinstance(value, dict))]
        for problem in overrides.misspelt(settings, [*flags, *names, *map(overrides.short_name, names)]):
            warn(problem, topic=problem)

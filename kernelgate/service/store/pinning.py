"""The rules for pins: where one may apply, and what a flag is with pins laid over it. All of it is pure."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from kernelgate.flags import graphs
from kernelgate.flags.file import FlagValue
from kernelgate.flags.overrides import BASELINE
from kernelgate.protocol import LAYERS
from kernelgate.service.core.decide import decide
from kernelgate.service.core.records import Evidence, OpInfo
from kernelgate.service.core.tunings import Tuning
from kernelgate.service.store.schema import PinRow
from kernelgate.status import Status


class Scope(NamedTuple):
    """The buckets where a pinned variant may run, or else why the pin can't apply."""

    buckets: list[str]
    problem: str | None = None
    unchecked: bool = False  # nothing speaks against it, but nothing speaks for it either


def scope(op: OpInfo, evidence: Evidence, variant: str, bucket: str | None) -> Scope:
    if variant not in (known.name for known in op.variants):
        return Scope([], "the op no longer has that variant")
    decision = decide(op, evidence, {})
    if why := decision.off.get(variant):
        return Scope([], f"it failed its check ({why})" if variant in decision.failed else why)
    right = {c.bucket for c in evidence.checks if c.variant == variant and c.status == Status.RIGHT and c.bucket}
    if buckets := sorted(right if bucket is None else {bucket} if graphs.bucket_of(bucket) in right else ()):
        return Scope(buckets)
    where = "any bucket" if bucket is None else "that bucket"
    return Scope([], f"it hasn't been checked right in {where} for this version of the op", unchecked=True)


def model_scope(tunings: Sequence[Tuning], option: str, choice: str | None) -> Scope:
    """A model's buckets are its choices. An option may be pinned if its latest trial kept the outputs."""
    latest = {one.choice: one for tuning in reversed(tunings) for one in tuning.tried if one.option == option}
    allowed = {LAYERS} if option == "off" else {name for name, one in latest.items() if one.speedup} - {LAYERS}
    if choices := sorted(allowed if choice is None else allowed & {choice}):
        return Scope(choices)
    return Scope([], "no tuning of this version of the model has found that it keeps the outputs")


def rankings(
    decided: Mapping[str, list[str]],
    pins: Sequence[PinRow],
    barred: Set[str],
    buckets: Callable[[PinRow], list[str]] = lambda pin: pin.buckets,
) -> dict[str, list[str]]:
    """One op's, with its pins, of which the later wins. `barred` are the variants that need a feature pinned off."""
    found = dict(decided)
    for pin in pins:
        if pin.value != BASELINE:
            for bucket in buckets(pin):
                found.pop(graphs.entry(bucket), None)
                found[bucket] = [pin.value]
        elif pin.bucket and graphs.is_entry(pin.bucket):
            found[pin.bucket] = [BASELINE]
        else:
            found = {bucket: ranking for bucket, ranking in found.items() if not graphs.holds(pin.bucket, bucket)}
    allowed = {bucket: [name for name in ranking if name not in barred] for bucket, ranking in found.items()}
    return {
        bucket: ranking
        for bucket, ranking in allowed.items()
        if ranking
        and not (graphs.is_entry(bucket) and ranking == (allowed.get(graphs.bucket_of(bucket)) or [BASELINE]))
    }


def value_at(value: FlagValue, bucket: str | None) -> bool | str:
    """Captured calls with no entry of their own have their bucket's."""
    if isinstance(value, bool):
        return value
    return value.get(bucket or "") or value.get(graphs.bucket_of(bucket or ""), BASELINE)


def changes(old: FlagValue | None, new: FlagValue) -> dict[str | None, tuple[Any, Any]]:
    """By bucket, which is None for a feature."""
    if isinstance(new, dict):
        was = old if isinstance(old, dict) else {}
        pairs = {bucket: (value_at(was, bucket), value_at(new, bucket)) for bucket in sorted(was | new)}
        return {bucket: pair for bucket, pair in pairs.items() if pair[0] != pair[1]}
    return {None: (old is True, new)} if (old is True) != new else {}


def reach(pin: PinRow) -> str:
    return f"on every stack with {pin.model}" if pin.model else f"on stack {pin.stack_id}"


def word(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)

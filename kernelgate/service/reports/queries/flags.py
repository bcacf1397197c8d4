"""The flags in force, their pins and their history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import orm, select

from kernelgate.flags import candidate_overlay, graphs, overrides
from kernelgate.flags.file import FlagValue
from kernelgate.flags.safety_pins import applied
from kernelgate.service.core.errors import NotFound, suggest
from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store import flag_revisions, safety_pins
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import FlipRow, PinRow

Kind = Literal["feature", "op"]


class Pin(BaseModel, from_attributes=True):
    stack: str = Field(validation_alias="stack_id", description="The one that it was made on.")
    flag: str
    bucket: str | None = Field(description="Null for a feature, or for all of an op's buckets.")
    value: bool | str
    who: str
    why: str
    at: datetime
    lapsed: str | None = Field(description="Why it doesn't apply, if it doesn't.")
    model: str | None = Field(description="A safety pin's GPU or CPU: it holds on every stack with that model.")


class Flag(BaseModel):
    stack: str
    flag: str
    kind: Kind
    value: bool | dict[str, str] = Field(description="With pins applied. An op's is `{bucket: variant}`.")
    pins: list[Pin]
    revision: str = Field(description="Send it with a change, to have that refused if the flag has changed since.")


class Flip(BaseModel, from_attributes=True):
    id: int
    stack: str = Field(validation_alias="stack_id")
    run: int = Field(validation_alias="run_id")
    flag: str
    bucket: str | None
    old: bool | str
    new: bool | str
    reason: str
    taken_back: bool = Field(description="If so, its rerun didn't bear it out, and it never took effect.")
    action: str | None = Field(description="`pin`, `unpin` or `rollback`, where a person did it.")
    who: str | None
    pin: str | None = Field(description="`held` if a pin kept it from taking effect; `lapsed` or `resumed` of a pin.")
    at: datetime


@dataclass
class State:
    """A flag as it stands on a stack, with the pins that hold there."""

    stack_id: str
    name: str
    value: FlagValue
    pins: Sequence[PinRow]
    last_flip: int | None

    @property
    def revision(self) -> str:
        return flag_revisions.of(self.value, self.pins, self.last_flip)

    def is_pinned(self, bucket: str) -> bool:
        return any(graphs.holds(pin.bucket, bucket) and not pin.lapsed for pin in self.pins)


def states(db: orm.Session, stack_id: str) -> dict[str, State]:
    """Every flag in force, by name."""
    store = FlagStore(db, stack_id)
    last_flips, pinned = flag_revisions.last_flips(db, stack_id), store.pins()
    return {
        name: State(stack_id, name, value, [pin for pin in pinned if pin.flag == name], last_flips.get(name))
        for name, value in store.values().items()
    }


def state(db: orm.Session, stack_id: str, name: str, *, is_feature: bool) -> State:
    """By its full name. A flag that no check or pin has set is off, or runs the baseline."""
    if found := states(db, stack_id).get(name):
        return found
    pinned = [pin for pin in FlagStore(db, stack_id).pins() if pin.flag == name]
    return State(stack_id, name, False if is_feature else {}, pinned, flag_revisions.last_flips(db, stack_id).get(name))


def after(db: orm.Session, recorded: Sequence[FlipRow]) -> State:
    """How a pin, unpin or rollback left its flag."""
    first = recorded[0]
    return state(db, first.stack_id, first.flag, is_feature=isinstance(first.new, bool))


def page(db: orm.Session, stack_ids: Sequence[str], window: Window = FIRST, *, kind: Kind | None = None) -> Page[Flag]:
    """By stack, and then by name."""
    found = [flag(one) for stack_id in stack_ids for one in states(db, stack_id).values()]
    return paging.of_list([one for one in found if kind in (None, one.kind)], window)


def one(db: orm.Session, stack_id: str, name: str) -> Flag:
    found = states(db, stack_id)
    return flag(found[full_name(name, {one.name: one.value for one in found.values()})])


def flag(one: State) -> Flag:
    kind: Kind = "feature" if isinstance(one.value, bool) else "op"
    held = [Pin.model_validate(row) for row in one.pins]
    return Flag(stack=one.stack_id, flag=one.name, kind=kind, value=one.value, pins=held, revision=one.revision)


def everywhere(db: orm.Session, stack_ids: Sequence[str]) -> dict[str, FlagValue]:
    """What holds on all of these stacks: a feature that is on for each, and a bucket's variant if they agree on it."""
    tables = [_looked_up(db, stack_id) for stack_id in stack_ids]
    found: dict[str, FlagValue] = {}
    for name, value in sorted({name: value for table in tables for name, value in table.items()}.items()):
        values = [table.get(name) for table in tables]
        if isinstance(value, bool):
            found[name] = all(other is True for other in values)
        else:
            choices = [other if isinstance(other, dict) else {} for other in values]
            found[name] = {b: v for b, v in sorted(value.items()) if all(other.get(b) == v for other in choices)}
    return found


def full_name(name: str, values: Mapping[str, FlagValue]) -> str:
    """An op's short name serves where it is unambiguous."""
    if name in values:
        return name
    known = [flag for flag, value in values.items() if isinstance(value, dict)]
    ops = overrides.matching(name, known)
    if len(ops) > 1:
        raise NotFound(f"{name} may mean {' or '.join(ops)}; give the full name")
    if not ops:
        hint = suggest(name, [*values, *map(overrides.short_name, known)]) if values else "no check has set any yet"
        raise NotFound(f"no flag is named {name!r}; {hint}")
    return ops[0]


def pins(db: orm.Session, window: Window = FIRST, *, stack: str | None = None, flag: str | None = None) -> Page[Pin]:
    """Newest first. With a stack, all that hold on it."""
    query = paging.newest_first(PinRow, flag=flag)
    query = query if stack is None else query.where(safety_pins.holding_on(db, stack))
    return paging.of_query(db, query, window, Pin.model_validate)


def flips(
    db: orm.Session,
    window: Window = FIRST,
    *,
    stack: str | None = None,
    flag: str | None = None,
    run: int | None = None,
) -> Page[Flip]:
    """Newest first."""
    query = paging.newest_first(FlipRow, stack_id=stack, flag=flag, run_id=run)
    return paging.of_query(db, query, window, Flip.model_validate)


def history(
    db: orm.Session, *, stack: str | None = None, flag: str | None = None, since: datetime | None = None
) -> list[Flip]:
    """Oldest first."""
    query = paging.matching(select(FlipRow), stack_id=stack, flag=flag)
    query = query.where(FlipRow.at >= since) if since else query
    return [Flip.model_validate(row) for row in db.scalars(query.order_by(FlipRow.id))]


def _looked_up(db: orm.Session, stack_id: str) -> dict[str, FlagValue]:
    """Lookups lay the flags of `ID+HASH` over those of `ID`."""
    layers = dict.fromkeys((candidate_overlay.plain_id(stack_id), stack_id))
    found = {name: value for layer in layers for name, value in FlagStore(db, layer).values().items()}
    pins = safety_pins.by_model(db).get(safety_pins.model(db, stack_id) or "", {})
    return applied({"description": {}, "flags": found, "basis": {}}, pins)["flags"]

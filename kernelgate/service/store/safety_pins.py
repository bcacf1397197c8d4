"""Which stacks a pin holds on, and the file that carries safety pins to stacks that were never checked."""

import functools
from pathlib import Path

from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import Session

from kernelgate.flags import candidate_overlay, file, paths
from kernelgate.flags.overrides import BASELINE
from kernelgate.flags.safety_pins import model_of
from kernelgate.service.core import reason_text
from kernelgate.service.store.schema import FlagRow, PinRow, StackRow


def is_safe(value: object) -> bool:
    return value is False or value == BASELINE


def model(db: Session, stack_id: str) -> str | None:
    return model_of(db.scalar(select(StackRow.description).filter_by(id=stack_id)) or {})


def holding_on(db: Session, stack_id: str) -> ColumnElement[bool]:
    """The stack's own pins and its model's. `ID+HASH` is still the stack `ID`, so it has that one's safe pins too."""
    found = [_made_for(stack_id)]
    if (plain := candidate_overlay.plain_id(stack_id)) != stack_id:
        inherited = db.execute(select(PinRow.id, PinRow.value).filter_by(stack_id=plain))
        found.append(PinRow.id.in_([number for number, value in inherited if is_safe(value)]))
    return or_(*found)


@functools.lru_cache(maxsize=256)  # it takes longer to build than to run
def _made_for(stack_id: str) -> ColumnElement[bool]:
    name = select(func.coalesce(*(StackRow.description[key].as_string() for key in ("gpu", "cpu"))))
    return or_(PinRow.stack_id == stack_id, PinRow.model == name.where(StackRow.id == stack_id).scalar_subquery())


def stacks_of(db: Session, name: str | None) -> list[str]:
    """The stacks with this model, the last seen first."""
    rows = db.execute(select(StackRow.id, StackRow.description).order_by(StackRow.last_seen.desc(), StackRow.id))
    return [stack_id for stack_id, description in rows if model_of(description) == name]


def with_own_flags(db: Session) -> set[str]:
    """The stacks that need a flags file. To lookups, any other is one that was never checked."""
    pinned = select(PinRow.stack_id).filter_by(model=None)
    return {*db.scalars(select(FlagRow.stack_id).distinct()), *db.scalars(pinned)}


def by_model(db: Session) -> dict[str, file.SafetyPins]:
    found: dict[str, file.SafetyPins] = {}
    columns = select(PinRow.model, PinRow.flag, PinRow.bucket, PinRow.value, PinRow.why)
    for name, flag, bucket, value, why in db.execute(columns.where(PinRow.model.is_not(None)).order_by(PinRow.id)):
        pins = found.setdefault(str(name), {})
        if value is False:
            pins.setdefault("off", {})[flag] = reason_text.pinned_off(why)
        else:
            buckets = pins.setdefault("baseline", {}).get(flag, [])
            pins["baseline"][flag] = True if isinstance(buckets, bool) or not bucket else sorted({*buckets, bucket})
    return found


def is_published(db: Session, home: Path) -> bool:
    try:
        return paths.pins_file(home).read_bytes() == file.dumps({}, by_model(db))
    except FileNotFoundError:
        return not by_model(db)
    except OSError:
        return False


def publish(db: Session, home: Path) -> None:
    """The caller holds the publishing lock, and has written the stacks' files: this one marks them as up to date."""
    if not is_published(db, home):
        paths.write_atomically(paths.pins_file(home), file.dumps({}, by_model(db)))

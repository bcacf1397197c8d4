"""The exported flags file, for a service whose clients poll for it. A stack is read again only if it has changed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, orm, select

from kernelgate.flags import candidate_overlay, file
from kernelgate.flags.safety_pins import model_of
from kernelgate.service.store import delivery, export
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import PinRow, ProbeRow, StackRow


class Export(NamedTuple):
    content: bytes
    etag: str


_PINS = select(*PinRow.__table__.columns).order_by(PinRow.id)
_STACKS = select(StackRow.id, StackRow.description, StackRow.last_seen, StackRow.published)
_COUNTED = (
    select(ProbeRow.stack_id, func.count(), func.max(ProbeRow.id)).where(~ProbeRow.retired).group_by(ProbeRow.stack_id)
)
_entries: Memo[file.StackFlags] = Memo()
_exports: Memo[Export] = Memo()


def get(db: orm.Session, chosen: Sequence[str] = ()) -> Export:
    """What `export.document` gives, with its tag."""
    pins = db.execute(_PINS).all()
    stamps = _stamps(db, chosen, pins)

    def entry(db: orm.Session, stack_id: str) -> file.StackFlags:
        return _entries.get(db, stack_id, stamps.get(stack_id), functools.partial(export.entry, db, stack_id))

    def make() -> Export:
        content = export.document(db, chosen, entry)
        return Export(content, delivery.etag(content))

    # The whole is kept, and the last selection. Any other is put together from the stacks' entries.
    return _exports.get(db, bool(chosen), (sorted(chosen), stamps, pins), make)


def _stamps(db: orm.Session, chosen: Sequence[str], pins: Sequence[Any]) -> dict[str, object]:
    """For each stack, something that changes with its entry: when its catalogue or flags did, its probes, its pins."""
    stacks, counted = _STACKS, _COUNTED
    if chosen:  # they, and all that they can bring
        named = {candidate_overlay.plain_id(one) for one in chosen}
        related = [one for one in db.scalars(select(StackRow.id)).all() if candidate_overlay.plain_id(one) in named]
        stacks, counted = stacks.where(StackRow.id.in_(related)), counted.where(ProbeRow.stack_id.in_(related))
    probes = {row.stack_id: row for row in db.execute(counted)}
    found: dict[str, object] = {}
    for stack in db.execute(stacks):
        ids, model = (stack.id, candidate_overlay.plain_id(stack.id)), model_of(stack.description)
        holding = [pin for pin in pins if pin.stack_id in ids or (model and pin.model == model)]
        found[stack.id] = stack, probes.get(stack.id), holding
    return found

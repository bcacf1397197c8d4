"""How each attempt at a candidate went."""

from collections.abc import Iterable

from sqlalchemy import orm, select

from kernelgate.service.store import database
from kernelgate.service.store.schema import AttemptRow, Json


def newest_first(db: orm.Session, candidate: str, against: str, wheel: str) -> Iterable[AttemptRow]:
    query = select(AttemptRow).filter_by(candidate=candidate, against=against, wheel=wheel)
    return db.scalars(query.order_by(AttemptRow.id.desc()))


def add_details(db: orm.Session, row: AttemptRow, run: int, more: Json) -> None:
    """To the row if it is this run's. Otherwise to a copy of it, so that an earlier run's record stays as it was."""
    if row.run_id != run:
        kept = ("candidate", "against", "ops", "wheel", "status", "reason", "details", "retry_after")
        row = AttemptRow(run_id=run, **{name: getattr(row, name) for name in kept})
    row.details = row.details | more
    database.save(db, row)

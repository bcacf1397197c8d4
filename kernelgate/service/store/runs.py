"""A run's life in the store: queued, running, and then done, failed, cancelled or interrupted. Each step commits."""

import contextlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Engine, delete, func, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from kernelgate.service.core.errors import Conflict, NotFound
from kernelgate.service.store import locks
from kernelgate.service.store.schema import (
    Base,
    FlipRow,
    LogRow,
    RunRow,
    ScheduleRow,
    now,
)

QUEUED, RUNNING, DONE = "queued", "running", "done"
FAILED, CANCELLED, INTERRUPTED = "failed", "cancelled", "interrupted"
KEPT = timedelta(days=90)
_MOST_RESUMPTIONS = 3  # a run that keeps dying may be what kills it
_RUNS_WITH_LOGS = 500


@contextlib.contextmanager
def alive(db: Session, home: Path, run_id: int) -> Iterator[locks.Lock]:
    """Held while a run is running, and let go however its process ends. Raises Taken if another has it."""
    with locks.at_once(db.get_bind().engine, home, f"runs/{run_id}") as lock:
        try:
            yield lock
        finally:
            (home / "runs" / f"{run_id}.lock").unlink(missing_ok=True)


def add(db: Session, **values: Any) -> RunRow:
    """It has its id at once. The caller commits."""
    db.add(row := RunRow(**values))
    db.flush()
    return row


def get(db: Session, run_id: int) -> RunRow:
    return db.get_one(RunRow, run_id, populate_existing=True)


def is_cancelled(engine: Engine, run_id: int) -> bool:
    """Whether someone has asked for it to stop. False while the store can't be read."""
    return _matches(engine, run_id, RunRow.cancelled_by.is_not(None))


def was_stopped(engine: Engine, run_id: int) -> bool:
    """Whether it is on record as interrupted or cancelled. False while the store can't be read."""
    return _matches(engine, run_id, RunRow.status.in_((INTERRUPTED, CANCELLED)))


def move(db: Session, run_id: int, was: str, **values: Any) -> bool:
    """Whether the run still had that status. Of two processes that try, one succeeds. The caller commits."""
    return bool(db.connection().execute(update(RunRow).filter_by(id=run_id, status=was).values(values)).rowcount)


def end(db: Session, run_id: int, status: str, **values: Any) -> None:
    """If it was the service's and was interrupted, another is queued to go on from its evidence."""
    row = get(db, run_id)
    if row.status != RUNNING:
        return
    if status == INTERRUPTED and row.cancelled_by is not None:
        status, values = CANCELLED, values | {"error": None}
    resumed = status == INTERRUPTED and row.request and row.resumptions < _MOST_RESUMPTIONS
    successor = _successor(row) if resumed else None
    if move(db, run_id, RUNNING, status=status, finished=now(), **values) and successor:
        db.add(successor)
        db.flush()
        db.execute(update(ScheduleRow).filter_by(run_id=run_id).values(run_id=successor.id))
    db.commit()


def cancel(db: Session, run_id: int, who: str, why: str) -> RunRow:
    """One that is running sees the request within a second or so, and stops itself."""
    if not 0 < run_id < 2**31 or db.get(RunRow, run_id) is None:
        raise NotFound(f"there is no run {run_id}")
    asked = {"cancelled_by": who, "cancelled_why": why}
    first = {name: func.coalesce(getattr(RunRow, name), said) for name, said in asked.items()}  # if two people ask
    moved = move(db, run_id, QUEUED, status=CANCELLED, finished=now(), **asked) or move(db, run_id, RUNNING, **first)
    db.commit()
    row = get(db, run_id)
    if not moved:
        raise Conflict(f"run {run_id} has already ended ({row.status})")
    return row


def notice_deaths(db: Session, home: Path) -> None:
    for run_id in db.scalars(select(RunRow.id).filter_by(status=RUNNING)).all():
        with contextlib.suppress(locks.Taken), alive(db, home, run_id):
            end(db, run_id, INTERRUPTED, error="its process died")


def forget_logs(db: Session) -> None:
    newest = select(RunRow.id).where(RunRow.status != QUEUED).order_by(RunRow.id.desc())
    if last := db.scalar(newest.offset(_RUNS_WITH_LOGS).limit(1)):
        db.execute(delete(LogRow).where(LogRow.run_id <= last))
        db.commit()


def forget_old_logs(db: Session, before: datetime) -> None:
    """But for those of runs that flipped a flag."""
    old = select(RunRow.id).where(RunRow.finished < before, ~select(FlipRow.id).filter_by(run_id=RunRow.id).exists())
    db.execute(delete(LogRow).where(LogRow.run_id.in_(old)))
    db.commit()


def forget_empty(db: Session) -> None:
    """Old runs that left no evidence, flip or log behind."""
    old = set(db.scalars(select(RunRow.id).where(RunRow.finished < now() - KEPT)))
    for key in (key for table in Base.metadata.tables.values() for key in table.foreign_keys):
        if old and key.column.table is RunRow.__table__:
            old -= set(db.scalars(select(key.parent).distinct()))
    ids = sorted(old)
    for start in range(0, len(ids), 500):
        db.execute(delete(RunRow).where(RunRow.id.in_(ids[start : start + 500])))
        db.commit()


def _matches(engine: Engine, run_id: int, condition: ColumnElement[bool]) -> bool:
    with contextlib.suppress(SQLAlchemyError), engine.connect() as connection:
        return connection.scalar(select(RunRow.id).filter_by(id=run_id).where(condition)) is not None
    return False


def _successor(row: RunRow) -> RunRow:
    same = {name: getattr(row, name) for name in ("command", "python", "trigger", "who", "why", "request")}
    return RunRow(**same, status=QUEUED, resumptions=row.resumptions + 1)

"""What is remembered of each schedule: its last success and failure, and the run that has claimed it."""

from collections.abc import Collection, Sequence

from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from kernelgate.service.store import runs
from kernelgate.service.store.schema import AttemptRow, RunRow, ScheduleRow, now

_BUSY_FAILURES = 4  # a busy GPU is nobody's fault, so the wait after it stays at minutes
_WAITS = select(*(AttemptRow.details[key].as_string() for key in ("until", "source")))


def rows(db: Session) -> dict[str, ScheduleRow]:
    return {row.name: row for row in db.scalars(select(ScheduleRow).execution_options(populate_existing=True))}


def new_row(name: str) -> ScheduleRow:
    return ScheduleRow(name=name, mark="", since=now(), failures=0)


def updated_rows(db: Session, names: Collection[str]) -> dict[str, ScheduleRow]:
    """All rows, after adding those of new names and settling those whose run has ended. It commits.

    Empty if another replica was adding the same rows.
    """
    found = rows(db)
    for row in found.values():
        _settle_if_ended(db, row)
    for name in sorted(set(names) - found.keys()):
        db.add(found.setdefault(name, new_row(name)))
    try:
        db.commit()
    except IntegrityError:
        db.rollback()
        return {}
    return found


def claim(db: Session, row: ScheduleRow, run_id: int, mark: str) -> bool:
    """Gives a schedule to a run if its row is still as it was read, so that it fires once even if two replicas both
    believe they lead. The caller commits or rolls back.
    """
    times = row.since, row.last_success, row.last_failure
    query = update(ScheduleRow).filter_by(name=row.name, mark=row.mark, run_id=None).values(run_id=run_id, mark=mark)
    if not db.connection().execute(query).rowcount:
        return False
    db.refresh(row)  # the row is locked now; SQLite would compare its times as text
    return times == (row.since, row.last_success, row.last_failure)


def claimed_by(db: Session, run_id: int) -> Sequence[ScheduleRow]:
    return db.scalars(select(ScheduleRow).filter_by(run_id=run_id).order_by(ScheduleRow.name)).all()


def settle(row: ScheduleRow, error: str | None, *, busy: bool = False) -> None:
    """Records a success or a failure, and ends the run's claim. The caller commits."""
    row.run_id, row.since, row.last_error = None, None, error
    if error is None:
        row.last_success, row.failures = now(), 0
    else:
        row.last_failure, row.failures = now(), min(row.failures + 1, _BUSY_FAILURES) if busy else row.failures + 1


def waiting_releases(db: Session, status: str) -> list[tuple[str, str]]:
    """When each attempt of that status may be made, as ISO text, and for which source. Earliest first."""
    return sorted((until, source) for until, source in db.execute(_WAITS.filter_by(status=status)) if until)


def _settle_if_ended(db: Session, row: ScheduleRow) -> None:
    """A run settles its own schedules, unless it is stopped first."""
    run = db.get(RunRow, row.run_id) if row.run_id else None
    if run is None or run.status in (runs.QUEUED, runs.RUNNING):
        return
    db.refresh(row, with_for_update=True)  # it may have done so, or been resumed, since this was read
    if row.run_id == run.id and run.status == runs.CANCELLED:
        row.run_id, row.since, row.failures = None, now(), 0
    elif row.run_id == run.id:
        settle(row, run.error or f"run {run.id} was {run.status}")
    db.commit()

"""Runs, with their progress and logs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import func, orm, select

from kernelgate.service.pipeline import pins
from kernelgate.service.pipeline.upgrades.attempt import FAILED
from kernelgate.service.reports.queries import paging, verdicts
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.reports.queries.verdicts import VerdictSummary
from kernelgate.service.store import safety_pins
from kernelgate.service.store.schema import FlipRow, LogRow, RunRow

RunStatus = Literal["queued", "running", "done", "failed", "cancelled", "interrupted"]
ACTIVE, ENDED = ("running", "queued"), ("done", "failed", "cancelled", "interrupted")
# Every page asks these, and a query takes longer to build than to run.
_ACTIVE = paging.plain(RunRow).where(RunRow.status.in_(ACTIVE)).order_by(RunRow.status.desc(), RunRow.id).limit(1)
_LAST_END = select(func.max(RunRow.finished))


class RunProgress(BaseModel):
    stage: str = ""
    done: int = 0
    steps: int = 0


class Run(BaseModel, from_attributes=True):
    id: int
    command: str
    status: RunStatus
    trigger: str = Field(description="`cli`, `api`, `schedule`, or `stack` when the installed stack changed.")
    who: str | None
    why: str | None
    request: dict[str, Any] | None
    started: datetime = Field(description="Or when it was queued, until it starts.")
    finished: datetime | None
    progress: RunProgress | None
    summary: dict[str, Any] | None = Field(description="Counts of what it found, and its regressions and errors.")
    error: str | None
    cancelled_by: str | None
    cancelled_why: str | None


class LogLine(BaseModel):
    id: int
    text: str
    at: datetime


class Change(NamedTuple):
    stack: str
    flag: str
    old: bool | str
    new: bool | str
    buckets: int


class Tried(NamedTuple):
    """The verdicts that a run gave."""

    regressed: list[VerdictSummary]
    others: list[VerdictSummary]

    @property
    def is_unfinished(self) -> bool:
        """Whether a candidate couldn't be tried, or not all of it could be compared."""
        return any(one.status == FAILED or one.complete is False for one in self.others)


def page(
    db: orm.Session,
    window: Window = FIRST,
    *,
    status: str | None = None,
    command: str | None = None,
    trigger: str | None = None,
) -> Page[Run]:
    """Newest first."""
    query = paging.newest_first(RunRow, status=status, command=command, trigger=trigger)
    return paging.of_query(db, query, window, Run.model_validate)


def one(db: orm.Session, number: int) -> Run:
    return Run.model_validate(paging.by_id(db, RunRow, number, "run"))


def active(db: orm.Session) -> Run | None:
    """The one that is running, or else the first in the queue."""
    return next(map(Run.model_validate, paging.rows(db, _ACTIVE)), None)


def last(db: orm.Session, command: str, statuses: Collection[str]) -> Run | None:
    query = paging.newest_first(RunRow, command=command).where(RunRow.status.in_(statuses)).limit(1)
    return next(map(Run.model_validate, paging.rows(db, query)), None)


def last_ended(db: orm.Session) -> str:
    """A mark that changes whenever a run ends. Empty until one has."""
    return str(db.scalar(_LAST_END) or "")


def tried(db: orm.Session, numbers: Sequence[int]) -> dict[int, Tried]:
    found = {number: Tried([], []) for number in numbers}
    for one in reversed(verdicts.page(db, paging.ALL, runs=numbers).items):
        # A release that was only read can break code too. That one was withdrawn later is no finding of the run's.
        is_regression = one.regression or (one.answer, one.standing) == ("wait", "newer")
        (found[one.run].regressed if is_regression else found[one.run].others).append(one)
    return found


def changes(db: orm.Session, number: int) -> list[Change]:
    """What a run's flips came to, with what it turned off first."""
    by_flag = defaultdict(list)
    for flip in db.scalars(select(FlipRow).filter_by(run_id=number).order_by(FlipRow.id)):
        by_flag[flip.stack_id, flip.flag].append(flip)
    found = [
        Change(stack, flag, old, new, len(list(same)))
        for (stack, flag), flips in by_flag.items()
        for (old, new), same in groupby(sorted(pins.net(flips).values()))
    ]
    return sorted(found, key=lambda change: not safety_pins.is_safe(change.new))


def counts(db: orm.Session) -> dict[tuple[str, str], int]:
    """By command and status."""
    query = select(RunRow.command, RunRow.status, func.count()).group_by(RunRow.command, RunRow.status)
    return {(command, status): count for command, status, count in db.execute(query)}


def logs(db: orm.Session, number: int, window: Window = FIRST, *, after: int = 0) -> Page[LogLine]:
    """Oldest first. `after` is the id of the last line that the caller has."""
    query = paging.plain(LogRow).where(LogRow.run_id == number, LogRow.id > after).order_by(LogRow.id)
    if not (found := paging.of_query(db, query, window, LogLine.model_validate)).total:
        paging.by_id(db, RunRow, number, "run")
    return found

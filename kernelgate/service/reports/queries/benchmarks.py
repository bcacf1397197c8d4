"""Timings of ops' variants, and of stacks themselves."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import orm, select

from kernelgate.service.core import pairing
from kernelgate.service.core.records import TRIALS, Purpose
from kernelgate.service.core.report import Entry
from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store.schema import TimingRow
from kernelgate.status import Status


class Benchmark(BaseModel):
    """One variant timed against one rival in one process. The figures are null unless the status is `done`."""

    id: int
    stack: str = Field(validation_alias="stack_id")
    run: int = Field(validation_alias="run_id")
    op: str = Field(
        validation_alias="name", description="An op's full name, or `stack.*` for a benchmark of the stack itself."
    )
    case: str
    variant: str
    rival: str
    purpose: Purpose
    status: Status
    reason: str
    retired: bool
    at: datetime
    microseconds: float | None = None
    rival_microseconds: float | None = None
    speedup: float | None = Field(default=None, description="The rival's time over the variant's.")
    low: float | None = Field(default=None, description="The lower end of the speedup's 99% interval.")
    high: float | None = None
    eager_speedup: float | None = Field(default=None, description="With the launch cost.")


class BenchmarkDetail(Benchmark):
    details: dict[str, Any] = Field(
        description="The raw samples and clocks, or else `pruned`; and the case's `flops` and `bytes`."
    )
    output: str


def page(
    db: orm.Session,
    window: Window = FIRST,
    *,
    stack: str | None = None,
    op: str | None = None,
    variant: str | None = None,
    case: str | None = None,
    purpose: str | None = None,
    run: int | None = None,
) -> Page[Benchmark]:
    """Newest first."""
    query = paging.newest_first(
        TimingRow, stack_id=stack, name=op, variant=variant, case=case, purpose=purpose, run_id=run
    )
    return paging.of_query(db, query, window, lambda row: Benchmark(**_figures(row)))


def one(db: orm.Session, number: int) -> BenchmarkDetail:
    return BenchmarkDetail(**_figures(paging.by_id(db, TimingRow, number, "benchmark result")))


def measured(db: orm.Session) -> Iterable[TimingRow]:
    """The reruns and the results of `bench` that were completed, oldest first."""
    query = select(TimingRow).where(TimingRow.status == Status.DONE, TimingRow.purpose.not_in(TRIALS))
    return db.scalars(query.order_by(TimingRow.id))


def _figures(row: Entry) -> Entry:
    return row | (vars(pairing.stored(row["pairing"])) if row["pairing"] else {})

"""An op's speed: on one stack, against the baseline and the hardware's measured ceiling, and from stack to stack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from statistics import geometric_mean
from typing import Any

from sqlalchemy import ColumnElement, Row, orm, select

from kernelgate.flags import graphs
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core import pairing
from kernelgate.service.core.decide import all_cases
from kernelgate.service.core.records import IN_GRAPH, Pairing, Purpose
from kernelgate.service.reports.queries import ops
from kernelgate.service.reports.queries.matrix import natural
from kernelgate.service.store import pinning
from kernelgate.service.store.flags import HELD
from kernelgate.service.store.schema import FlagRow, FlipRow, TimingRow
from kernelgate.status import Status

# The benchmark of the stack that does each kind of work as fast as the hardware can.
CEILINGS = {"bytes": "stack.copy", "flops": "stack.matmul"}

Work = dict[str, float]  # bytes, flops, or both


@dataclass(frozen=True)
class Speed(Pairing):
    """From one run: the rerun of a flip, or else the median of its processes, with an interval that spans theirs."""

    timing_id: int
    rival: str


@dataclass
class Case:
    label: str
    bucket: str
    choice: str
    speeds: dict[str, Speed]
    work: Work = field(default_factory=dict)

    @property
    def baseline_microseconds(self) -> float:
        return self.speeds.get(self.choice, next(iter(self.speeds.values()))).rival_microseconds

    @property
    def speedup(self) -> float:
        return self.speeds[self.choice].speedup if self.choice in self.speeds else 1.0

    def bound(self, ceilings: Work) -> str | None:
        """The kind of work that would take longest at its ceiling: the roofline's side. It needs every ceiling."""
        if not self.work or not self.work.keys() <= ceilings.keys():
            return None
        return max(self.work, key=lambda kind: self.work[kind] / ceilings[kind])

    def share(self, microseconds: float, ceilings: Work) -> float | None:
        kind = self.bound(ceilings)
        return self.work[kind] / microseconds / ceilings[kind] if kind else None


@dataclass
class Standing(ops.State):
    cases: list[Case]

    @property
    def won(self) -> dict[str, str]:
        return {bucket: choice for bucket, choice in self.choices.items() if choice != BASELINE}

    def runs(self, bucket: str) -> str:
        return str(pinning.value_at(self.choices, bucket))

    def wins(self, variant: str | None = None) -> int:
        """The buckets in which this variant runs, or any, if only for captured calls."""
        return len({graphs.bucket_of(bucket) for bucket, choice in self.won.items() if variant in (None, choice)})

    @property
    def bucket_count(self) -> int:
        return len(set(map(graphs.bucket_of, self.buckets)))

    @cached_property
    def buckets(self) -> dict[str, list[Case]]:
        names = {*self.decision.reasons, *self.choices, *(case.bucket for case in self.cases)}
        return {name: [case for case in self.cases if case.bucket == name] for name in sorted(names, key=natural)}

    @property
    def off_by_reason(self) -> dict[str, list[str]]:
        """The variants that are off without having failed."""
        found = defaultdict(list)
        for name, reason in self.decision.off.items():
            if name not in self.decision.failed:
                found[reason].append(name)
        return found

    @property
    def speedup(self) -> float | None:
        return geometric_mean(case.speedup for case in self.cases) if self.cases else None


@dataclass
class Point:
    """One version of an op or a benchmark, on one stack."""

    stack_id: str
    at: datetime  # when it was first timed
    measured: datetime  # and last, which is when its figures are from
    speeds: dict[str, Speed]
    choice: str | None = None
    flipped_from: str | None = None

    @property
    def times(self) -> dict[str, float]:
        first = self.speeds.get(self.choice or "", next(iter(self.speeds.values())))
        return {first.rival: first.rival_microseconds} | {name: one.microseconds for name, one in self.speeds.items()}


def standing(db: orm.Session, stack_id: str, state: ops.State) -> Standing:
    op, evidence, choices = state.op, state.evidence, state.choices
    buckets = {check.case: check.bucket for check in evidence.checks if check.bucket is not None}
    mine = (TimingRow.stack_id == stack_id, TimingRow.name == op.name, TimingRow.version == op.version)
    by_case = defaultdict(list)
    for row in _timings(db, *mine, TimingRow.rival == BASELINE, ~TimingRow.retired):
        by_case[row.case].append(row)
    cases = [
        Case(label, buckets[label], choices.get(buckets[label], BASELINE), _speeds(by_case[label]))
        for label in (case.label for case in all_cases(op, evidence))
        if label in by_case and label in buckets
    ]
    for entry in state.recorded:
        if entry["skipped"]:
            state.decision.reasons.setdefault(entry["bucket"], {})[entry["case"]] = entry["skipped"]
    return Standing(**vars(state), cases=cases)


def add_work(db: orm.Session, cases: Sequence[Case]) -> None:
    by_timing = {next(iter(case.speeds.values())).timing_id: case for case in cases}
    for timing_id, work in work_of(db, by_timing).items():
        by_timing[timing_id].work = work


def work_of(db: orm.Session, timing_ids: Iterable[int]) -> dict[int, Work]:
    query = select(TimingRow.id, *(TimingRow.details[kind].as_float() for kind in CEILINGS))
    return {
        timing_id: {kind: amount for kind, amount in zip(CEILINGS, amounts, strict=True) if amount}
        for timing_id, *amounts in db.execute(query.where(TimingRow.id.in_(list(timing_ids))))
    }


def ceilings(db: orm.Session, stack_id: str) -> Work:
    """Work per microsecond, as last measured on this very stack."""
    found = {}
    for kind, name in CEILINGS.items():
        rows = _timings(db, TimingRow.stack_id == stack_id, TimingRow.name == name, ~TimingRow.retired)
        if rows and (amount := work_of(db, [rows[-1].id])[rows[-1].id].get(kind)):
            found[kind] = amount / rows[-1].pairing["microseconds"]
    return found


def history(db: orm.Session, stack_ids: Sequence[str], op: str, case: Case) -> list[Point]:
    """With the variant that each stack was left running, and where that differs from the one before."""
    mine = (TimingRow.name == op, TimingRow.case == case.label, TimingRow.rival == BASELINE)
    points = _points(_timings(db, TimingRow.stack_id.in_(stack_ids), *mine))
    query = select(FlipRow.stack_id, FlipRow.new, FlipRow.at).filter_by(flag=op, bucket=case.bucket, taken_back=False)
    query = query.where(FlipRow.stack_id.in_(stack_ids), FlipRow.pin.is_distinct_from(HELD))
    flips = db.execute(query.order_by(FlipRow.id)).all()
    for index, point in enumerate(points):
        until = next((later.at for later in points[index + 1 :] if later.stack_id == point.stack_id), None)
        made = [flip.new for flip in flips if flip.stack_id == point.stack_id and (until is None or flip.at < until)]
        point.choice = made[-1] if made else BASELINE
        if index and points[index - 1].choice != point.choice:
            point.flipped_from = points[index - 1].choice
    return points


def flipped_buckets(db: orm.Session, stack_ids: Sequence[str], op: str) -> set[str]:
    """Those whose winner isn't the same on all of these stacks."""
    found = db.scalars(select(FlagRow.value).where(FlagRow.stack_id.in_(stack_ids), FlagRow.name == op))
    values = [value for value in found if isinstance(value, dict)]
    return {bucket for bucket in set().union(*values) if len({value.get(bucket) for value in values}) > 1}


def stack_benchmarks(db: orm.Session, stack_ids: Sequence[str]) -> dict[tuple[str, str], list[Point]]:
    """By name and case."""
    rows = defaultdict(list)
    for row in _timings(db, TimingRow.stack_id.in_(stack_ids), TimingRow.name.startswith("stack.")):
        rows[row.name, row.case].append(row)
    return {key: _points(rows[key]) for key in sorted(rows)}


def benchmark_failures(db: orm.Session, stack_id: str) -> dict[str, str]:
    """By name, how each benchmark of the stack last failed to give a figure."""
    query = select(TimingRow.name, TimingRow.status, TimingRow.reason).filter_by(stack_id=stack_id, retired=False)
    query = query.where(TimingRow.name.startswith("stack."), TimingRow.status != Status.DONE).order_by(TimingRow.id)
    return {name: f"{status}: {reason}" for name, status, reason in db.execute(query)}


def _timings(db: orm.Session, *conditions: ColumnElement[bool]) -> Sequence[Row[Any]]:
    """Those of eager calls, oldest first."""
    conditions += (TimingRow.purpose.not_in(IN_GRAPH),)
    names = ("id", "stack_id", "run_id", "name", "version", "purpose", "variant", "rival", "case", "pairing", "at")
    query = select(*(getattr(TimingRow, name) for name in names)).where(*conditions, TimingRow.status == Status.DONE)
    return sorted(db.execute(query), key=lambda row: row.id)


def _points(rows: Sequence[Row[Any]]) -> list[Point]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.stack_id, row.version].append(row)
    points = (Point(stack_id, group[0].at, group[-1].at, _speeds(group)) for (stack_id, _), group in groups.items())
    return sorted(points, key=lambda point: point.at)


def _speeds(rows: Sequence[Row[Any]]) -> dict[str, Speed]:
    found = {}
    for variant, last in {row.variant: row for row in rows}.items():
        mine = [row for row in rows if (row.variant, row.run_id) == (variant, last.run_id)]
        # A flip's speedup is its rerun's, here as everywhere.
        processes = [row for row in mine if row.purpose == Purpose.RERUN] or mine
        figures = pairing.pooled([pairing.stored(row.pairing) for row in processes])
        found[variant] = Speed(**vars(figures), timing_id=processes[-1].id, rival=last.rival)
    return found

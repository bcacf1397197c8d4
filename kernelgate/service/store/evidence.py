"""One stack's evidence: adding to it, and reading what still counts."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import select, update
from sqlalchemy.orm import Session, defer
from sqlalchemy.orm.interfaces import ORMOption

from kernelgate.service.core import pairing
from kernelgate.service.core.records import (
    Check,
    Comparison,
    Evidence,
    FeatureInfo,
    OpInfo,
    Purpose,
    Result,
    Subject,
    Timing,
)
from kernelgate.service.store import recorded_calls, renewal
from kernelgate.service.store.schema import CheckRow, EvidenceRow, ProbeRow, TimingRow
from kernelgate.status import Status


class ProbeResult(NamedTuple):
    id: int
    status: str
    reason: str


Row = TypeVar("Row", bound=EvidenceRow)
Probe = TypeVar("Probe", ProbeRow, ProbeResult)


@dataclasses.dataclass
class EvidenceStore:
    db: Session
    stack_id: str

    def rows(self, table: type[Row], subject: Subject, *options: ORMOption) -> Sequence[Row]:
        """Oldest first."""
        if renewed := renewal.under_way(self.db, self.stack_id, subject):
            return renewed.rows(table, subject)
        mine = (table.stack_id == self.stack_id, table.name == subject.name, table.version == subject.version)
        return self.db.scalars(select(table).options(*options).where(*mine, ~table.retired).order_by(table.id)).all()

    def probe(self, feature: FeatureInfo) -> ProbeRow | None:
        """The result that answers for a feature."""
        return next(reversed(_answers(self.rows(ProbeRow, feature))), None)

    def answers(self, versions: Mapping[str, str]) -> dict[str, list[ProbeResult]]:
        """For many features, given with their versions, in one query. The last of each list is what `probe` gives."""
        query = select(ProbeRow.name, ProbeRow.version, ProbeRow.id, ProbeRow.status, ProbeRow.reason)
        query = query.filter_by(stack_id=self.stack_id).where(~ProbeRow.retired).order_by(ProbeRow.id)
        found = defaultdict(list)
        for name, version, number, status, reason in self.db.execute(query).all():
            if versions.get(name) == version:
                found[name].append(ProbeResult(number, status, reason))
        return {name: _answers(found[name]) for name in versions if name in found}

    def features_on(self, features: Iterable[FeatureInfo]) -> frozenset[str]:
        return frozenset(f.name for f in features if (row := self.probe(f)) and row.status == Status.SUPPORTED)

    def of(self, op: OpInfo, features: Iterable[FeatureInfo], checks: tuple[Check, ...] = ()) -> Evidence:
        """`checks` are the op's, if the caller has read them."""
        timings = map(_timing, self.rows(TimingRow, op, defer(TimingRow.details), defer(TimingRow.output)))
        calls = dict.fromkeys(row.call for row in recorded_calls.cases(self.db, op.name, self.stack_id))
        return Evidence(self.features_on(features), checks or self.checks(op), tuple(timings), tuple(calls))

    def checks(self, op: OpInfo) -> tuple[Check, ...]:
        return tuple(map(_check, self.rows(CheckRow, op)))

    def add_probe(self, run: int, feature: FeatureInfo, result: Result) -> None:
        self._add(ProbeRow, run, feature, result)

    def add_check(self, run: int, op: OpInfo, variant: str, case: str, result: Result) -> None:
        self._add(CheckRow, run, op, result, variant=variant, case=case, bucket=result.bucket)

    def add_timing(self, run: int, op: Subject, of: Comparison, result: Result) -> Timing:
        summary = None
        if result.status == Status.DONE:
            summary = dataclasses.asdict(pairing.summarise(result.details["blocks"], result.details["eager_blocks"]))
        return _timing(self._add(TimingRow, run, op, result, pairing=summary, **dataclasses.asdict(of)))

    def retire(self, names: Sequence[str] | None = None) -> None:
        """Stop counting the evidence on some features and ops, or all of it. The caller commits."""
        for table in (ProbeRow, CheckRow, TimingRow):
            chosen = update(table).where(table.stack_id == self.stack_id).values(retired=True)
            self.db.execute(chosen if names is None else chosen.where(table.name.in_(names)))

    def retire_variant(self, op: str, variant: str) -> None:
        """Its checks, and its timings on either side. The caller commits."""
        timed = (TimingRow.variant == variant) | (TimingRow.rival == variant)
        for table, its in ((CheckRow, CheckRow.variant == variant), (TimingRow, timed)):
            self.db.execute(update(table).filter_by(stack_id=self.stack_id, name=op).where(its).values(retired=True))

    def refile(self, subject: Subject, version: str) -> None:
        """Move a subject's evidence to another version that names the same code. The caller commits."""
        for table in (CheckRow, TimingRow):
            mine = {"stack_id": self.stack_id, "name": subject.name, "version": subject.version}
            self.db.execute(update(table).filter_by(**mine).values(version=version))

    def _add(self, table: type[Row], run: int, subject: Subject, result: Result, **more: Any) -> Row:
        fields = result.model_dump(include={"status", "reason", "details", "output"})
        row = table(stack_id=self.stack_id, run_id=run, name=subject.name, version=subject.version, **fields, **more)
        row.retired = bool(renewal.under_way(self.db, self.stack_id, subject)) and not renewal.counts_at_once(row)
        self.db.add(row)
        self.db.commit()  # each result by itself, so that an interrupted run resumes from here
        return row


def _answers(results: Sequence[Probe]) -> list[Probe]:
    """The rule for which of a feature's results count, the newest last: `unknown` only if there was never another."""
    return [result for result in results if result.status != Status.UNKNOWN] or list(results)


def _check(row: CheckRow) -> Check:
    return Check.of(row.variant, row.case, row.status, row.bucket, row.reason, row.details)


def _timing(row: TimingRow) -> Timing:
    of = Comparison(Purpose(row.purpose), row.variant, row.rival, row.case)
    return Timing(of, Status(row.status), pairing.stored(row.pairing) if row.pairing else None, row.reason)

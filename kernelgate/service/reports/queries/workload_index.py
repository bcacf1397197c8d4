"""Every stored tuning and comparison in brief, filed by workload. A row is large, so each is read only once."""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import func, orm, select

from kernelgate.service.core.report import Entry
from kernelgate.service.core.tunings import Outcome, Tuning
from kernelgate.service.pipeline.upgrades.attempt import TRIED
from kernelgate.service.pipeline.upgrades.verdict import REGRESSIONS, Kind
from kernelgate.service.pipeline.workload_choice import TYPED
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import AttemptRow, TuningRow

_WORST_FIRST: tuple[Kind, ...] = (*REGRESSIONS, "unanswered", "gained", "fixed", "faster", "same")


class Brief(BaseModel):
    """A tuning's main figures, as in the whole one."""

    id: int
    run: int
    at: datetime
    stack: str
    workload: str | None
    command: str
    outcome: Outcome
    exit_status: int
    reason: str
    model: str | None
    label: str | None
    step: str | None
    before_microseconds: float | None
    microseconds: float | None
    speedup: float | None
    low: float | None
    high: float | None
    before_bytes: int | None
    bytes: int | None
    kept: dict[str, str] = Field(description="Each choice's option that its trials kept.")


class Tuned(Tuning):
    id: int
    run: int
    at: datetime


class Change(BaseModel):
    kind: Kind
    subject: str
    aspect: str | None = Field(None, description="`exit`, `test`, `time`, `host_memory`, `gpu_memory` or `metric`.")
    before: str | None = Field(None, description="On the installed stack, as text.")
    after: str | None = None
    reason: str = ""


class Comparison(BaseModel):
    """The whole command on a candidate, against an installed stack."""

    verdict: int
    at: datetime
    candidate: str
    stack: str = Field(description="The installed one.")
    candidate_stack: str | None
    workload: str | None
    command: str
    runs: int = Field(description="On each side.")
    tests: int
    findings: list[Change] = Field(description="The worst first. The verdict has their figures and output.")


_briefs: Memo[Brief] = Memo()
_comparisons: Memo[list[Comparison]] = Memo()
_filed: Memo[dict[str, list[Comparison]]] = Memo()
# Attempts are only added, and one that was tried never changes.
_LAST = select(AttemptRow.at, select(func.count()).select_from(AttemptRow).scalar_subquery()).order_by(
    AttemptRow.id.desc()
)


def id_of(name: str | None, command: str) -> str:
    """Its name. A typed command has a digest, and so has a name that verdicts or URLs give another meaning."""
    if name and name not in (TYPED, ".", ".."):
        return name
    return f"~{hashlib.sha256(command.encode(errors='replace')).hexdigest()[:12]}"


def tunings(db: orm.Session) -> dict[str, list[Brief]]:
    """By workload, oldest first."""

    def brief(number: int) -> Brief:
        whole = tuning(db, number)
        return Brief(**dict(whole), kept={one.choice: one.option for one in whole.tried if one.kept})

    found = defaultdict(list)
    for number, at in db.execute(select(TuningRow.id, TuningRow.at).order_by(TuningRow.id)).all():
        one = _briefs.get(db, number, at, functools.partial(brief, number))
        found[id_of(one.workload, one.command)].append(one)
    return dict(found)


def tuning(db: orm.Session, number: int) -> Tuned:
    row = db.get_one(TuningRow, number)
    return Tuned(**_sendable(row.details), id=row.id, run=row.run_id, at=row.at)


def comparisons(db: orm.Session) -> dict[str, list[Comparison]]:
    """By workload, the latest for each candidate and stack, oldest first. Nobody may change them."""
    return _filed.get(db, None, db.execute(_LAST.limit(1)).all(), lambda: _file(db))


def _file(db: orm.Session) -> dict[str, list[Comparison]]:
    latest: dict[tuple[str, str, str], Comparison] = {}
    for number, at in db.execute(select(AttemptRow.id, AttemptRow.at).filter_by(status=TRIED)).all():
        for one in _comparisons.get(db, number, at, functools.partial(_compared, db, number)):
            key = id_of(one.workload, one.command), one.candidate, one.stack
            latest[key] = max(one, latest.get(key, one), key=lambda one: one.verdict)
    found = defaultdict(list)
    for (workload, *_), one in sorted(latest.items(), key=lambda item: item[1].verdict):
        found[workload].append(one)
    return dict(found)


def _compared(db: orm.Session, number: int) -> list[Comparison]:
    row = db.get_one(AttemptRow, number, options=[orm.undefer(AttemptRow.details)])
    verdict = _sendable(row.details) if row.details.get("workloads") else {}
    counterparts = {one["installed"]: one["candidate"] for one in verdict.get("stacks", ())}
    return [
        Comparison(
            verdict=row.id,
            at=row.at,
            candidate=row.candidate,
            candidate_stack=counterparts.get(ran["stack"]),
            workload=None if ran["name"] == TYPED else ran["name"],
            findings=list(_findings(verdict, ran)),
            **{key: ran[key] for key in ("stack", "command", "runs", "tests")},
        )
        for ran in verdict.get("workloads", ())
    ]


def _findings(verdict: Entry, ran: Entry) -> Iterator[Change]:
    for kind in _WORST_FIRST:
        for one in verdict[kind]:
            if (one.get("workload"), one.get("stack")) == (ran["name"], ran["stack"]):
                yield Change(kind=kind, **one)


def _sendable(details: Entry) -> Any:
    """JSON in UTF-8 has no NaN, and no half of a surrogate pair, as a command or its output may."""
    return json.loads(json.dumps(details, ensure_ascii=False).encode(errors="replace"), parse_constant=lambda _: None)

"""Probe results: those that were run on a stack, and those that were only compiled."""

import functools
import sys
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import Text, cast, func, orm, select

from kernelgate.service.core.report import Entry
from kernelgate.service.reports.queries import paging, stacks
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store.evidence import EvidenceStore
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import CompileRow, ProbeRow, StackRow
from kernelgate.status import Status


class Probe(BaseModel):
    id: int
    stack: str = Field(validation_alias="stack_id")
    run: int = Field(validation_alias="run_id")
    feature: str = Field(validation_alias="name")
    status: Status
    reason: str
    current: bool = Field(description="Whether this is the answer that counts for its stack and feature.")
    at: datetime


class ProbeDetail(Probe):
    details: dict[str, Any]
    output: str


class Compile(BaseModel):
    id: int
    run: int = Field(validation_alias="run_id")
    feature: str = Field(validation_alias="name")
    arch: str
    toolchain: str
    release: str
    loaded: dict[str, Any]
    status: Status
    reason: str
    label: Literal["compiled, not run"] = "compiled, not run"
    at: datetime


class CompileDetail(Compile):
    output: str


class Answer(NamedTuple):
    id: int
    status: str


# A catalogue changes only as its stack is seen, and probes are only added or retired.
_SEEN = select(StackRow.id, cast(StackRow.last_seen, Text)).order_by(*stacks.ORDER)
_TOTALS = select(select(func.max(ProbeRow.id)).correlate(None).scalar_subquery(), func.count()).where(~ProbeRow.retired)
_answers: Memo[dict[str, Answer]] = Memo()
_all_answers: Memo[dict[str, dict[str, Answer]]] = Memo()


def current(db: orm.Session) -> dict[str, dict[str, Answer]]:
    """By stack, in `stacks.ORDER`, and then by feature: the answer that counts."""
    seen, totals = db.execute(_SEEN).all(), db.execute(_TOTALS).one()

    def by_stack() -> dict[str, dict[str, Answer]]:
        counted = select(ProbeRow.stack_id, func.count(), func.max(ProbeRow.id)).where(~ProbeRow.retired)
        stamps = {stack: tuple(stamp) for stack, *stamp in db.execute(counted.group_by(ProbeRow.stack_id))}
        return {
            stack: _answers.get(db, stack, (time, stamps.get(stack)), functools.partial(_read, db, stack))
            for stack, time in seen
        }

    return _all_answers.get(db, None, (seen, totals), by_stack)


def page(
    db: orm.Session,
    window: Window = FIRST,
    *,
    stack: str | None = None,
    feature: str | None = None,
    status: str | None = None,
    superseded: bool = False,
) -> Page[Probe]:
    """Newest first. With `superseded`, also those that no longer count."""
    answers = current(db)
    query = paging.newest_first(ProbeRow)
    if superseded:
        query = paging.matching(query, stack_id=stack, name=feature, status=status)
        return paging.of_query(db, query, window, lambda row: Probe(**_marked(row, answers)))
    numbers = [
        answer.id
        for stack_id, found in answers.items()
        if stack in (None, stack_id)
        for name, answer in found.items()
        if (feature is None or name == feature) and (status is None or answer.status == status)
    ]
    shown = paging.of_list(sorted(numbers, reverse=True), window)
    rows = paging.rows(db, query.where(ProbeRow.id.in_(shown.items)))
    return paging.of_part([Probe(**_marked(row, answers)) for row in rows], shown.total, window)


def one(db: orm.Session, number: int) -> ProbeDetail:
    return ProbeDetail(**_marked(paging.by_id(db, ProbeRow, number, "probe result"), current(db)))


def compiles(
    db: orm.Session,
    window: Window = FIRST,
    *,
    feature: str | None = None,
    arch: str | None = None,
    toolchain: str | None = None,
    release: str | None = None,
) -> Page[Compile]:
    """Newest first."""
    query = paging.newest_first(CompileRow, name=feature, arch=arch, toolchain=toolchain, release=release)
    return paging.of_query(db, query, window, Compile.model_validate)


def one_compile(db: orm.Session, number: int) -> CompileDetail:
    return CompileDetail(**paging.by_id(db, CompileRow, number, "compile result"))


def _read(db: orm.Session, stack: str) -> dict[str, Answer]:
    catalogue = db.scalars(select(StackRow.catalogue).filter_by(id=stack)).one()
    versions = {feature["name"]: feature["version"] for feature in catalogue.get("features", ())}
    found = EvidenceStore(db, stack).answers(versions)
    return {sys.intern(name): Answer(results[-1].id, sys.intern(results[-1].status)) for name, results in found.items()}


def _marked(row: Entry, answers: dict[str, dict[str, Answer]]) -> Entry:
    return row | {"current": answers.get(row["stack_id"], {}).get(row["name"]) == (row["id"], row["status"])}

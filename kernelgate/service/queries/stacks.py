"""The stacks that have been seen."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import orm, select

from kernelgate.service.errors import NotFound
from kernelgate.service.queries import paging
from kernelgate.service.queries.paging import FIRST, Page, Window
from kernelgate.service.records import Catalogue
from kernelgate.service.store.schema import StackRow

# Installed stacks come before candidates, and the latest first.
ORDER = (StackRow.candidate.is_not(None), StackRow.last_seen.desc(), StackRow.id)


class Stack(BaseModel):
    id: str
    description: dict[str, str]
    candidate: str | None = Field(description="What was laid over an installed stack to make it, if it is a candidate.")
    own: bool = Field(description="Whether it is installed on the service's machine.")
    last_seen: datetime


class StackDetail(Stack):
    loaded: dict[str, Any] = Field(description="The versions that its libraries reported once loaded.")
    features: list[str]
    ops: dict[str, list[str]] = Field(description="Each op's variants.")


def page(db: orm.Session, own: Sequence[str], window: Window = FIRST, *, candidate: bool | None = None) -> Page[Stack]:
    query = select(StackRow).options(orm.defer(StackRow.catalogue), orm.defer(StackRow.loaded))
    if candidate is not None:
        query = query.where(StackRow.candidate.is_not(None) if candidate else StackRow.candidate.is_(None))
    query = query.order_by(StackRow.id.not_in(own), *ORDER)
    return paging.of_query(db, query, window, lambda row: _stack(row, own))


def one(db: orm.Session, own: Sequence[str], stack_id: str) -> StackDetail:
    row = db.get_one(StackRow, known(db, stack_id))
    catalogue = Catalogue.model_validate(row.catalogue)
    return StackDetail(
        **dict(_stack(row, own)),
        loaded=row.loaded,
        features=[feature.name for feature in catalogue.features],
        ops={op.name: [variant.name for variant in op.variants] for op in catalogue.ops},
    )


def known(db: orm.Session, stack_id: str) -> str:
    """The id as it is stored. An unquoted `+` arrives from a query string as a space."""
    if found := db.scalar(select(StackRow.id).filter_by(id=stack_id.replace(" ", "+"))):
        return found
    raise NotFound(f"no stack has the id {stack_id!r}")


def answering(db: orm.Session, own: Sequence[str]) -> list[str]:
    """Of this machine's stacks, those that answer when none is named: its GPUs', or with no GPU its CPU's."""
    if len(own) < 2 or "gpu" in (db.scalar(select(StackRow.description).filter_by(id=own[-1])) or {}):
        return list(own)
    return list(own[:-1])  # only the last can be the CPU's


def _stack(row: StackRow, own: Sequence[str]) -> Stack:
    return Stack(
        id=row.id, description=row.description, candidate=row.candidate, own=row.id in own, last_seen=row.last_seen
    )

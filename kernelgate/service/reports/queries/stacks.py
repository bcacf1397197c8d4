"""The stacks that have been seen."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import Text, cast, func, orm, select

from kernelgate.service.core.errors import NotFound
from kernelgate.service.core.records import Catalogue
from kernelgate.service.core.report import Entry
from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import NodeRow, StackRow

# Installed stacks come before candidates, and the latest first.
ORDER = (StackRow.candidate.is_not(None), StackRow.last_seen.desc(), StackRow.id)

_NAMED_NODES = 3
_LISTED = select(StackRow.id, StackRow.description, StackRow.candidate, StackRow.last_seen).order_by(*ORDER)
_AS_TEXT = _LISTED.with_only_columns(*(cast(column, Text) for column in _LISTED.selected_columns))
_PLACE = func.row_number().over(partition_by=NodeRow.stack_id, order_by=NodeRow.name).label("place")
_TOTAL = func.count().over(partition_by=NodeRow.stack_id).label("total")
_RANKED = select(NodeRow.stack_id, NodeRow.name, _PLACE, _TOTAL).where(NodeRow.present).subquery()
_FIRST_NODES = select(_RANKED).where(_RANKED.c.place <= _NAMED_NODES).order_by(_RANKED.c.place)


class Node(BaseModel):
    name: str
    address: str
    gpus: int = Field(description="How many of its GPUs have the stack.")
    present: bool = Field(description="Whether it had the stack at the latest look at its cluster.")
    last_seen: datetime


class Stack(BaseModel):
    id: str
    description: dict[str, str]
    candidate: str | None = Field(description="What was laid over an installed stack to make it, if it is a candidate.")
    own: bool = Field(description="Whether it is installed on the service's machine, or on its fleet.")
    last_seen: datetime
    node_count: int = Field(default=0, description="How many nodes of a fleet have it now.")
    nodes: list[str] = Field(default=[], description="The first three of them, by name.")

    @property
    def hardware(self) -> tuple[str | None, ...]:
        """Times can be compared only where this is the same."""
        return self.description.get("gpu") or self.description.get("cpu"), self.description.get("size")


class StackDetail(Stack):
    loaded: dict[str, Any] = Field(description="The versions that its libraries reported once loaded.")
    features: list[str]
    ops: dict[str, list[str]] = Field(description="Each op's variants.")


_every: Memo[list[Stack]] = Memo()


def page(db: orm.Session, own: Sequence[str], window: Window = FIRST, *, candidate: bool | None = None) -> Page[Stack]:
    return paging.of_list([one for one in every(db, own) if candidate in (None, one.candidate is not None)], window)


def every(db: orm.Session, own: Sequence[str] = ()) -> list[Stack]:
    """`own` first, and then in `ORDER`. Most pages list them, so they are shared, and nobody may change one."""
    present = _present(db)

    def read() -> list[Stack]:
        return sorted((_stack(row, own, present) for row in paging.rows(db, _LISTED)), key=lambda stack: not stack.own)

    return _every.get(db, bool(own), (db.execute(_AS_TEXT).all(), present, tuple(own)), read)


def one(db: orm.Session, own: Sequence[str], stack_id: str) -> StackDetail:
    [row] = paging.rows(db, paging.plain(StackRow).filter_by(id=known(db, stack_id)))
    catalogue = Catalogue.model_validate(row["catalogue"])
    return StackDetail(
        **dict(_stack(row, own, _present(db))),
        loaded=row["loaded"],
        features=[feature.name for feature in catalogue.features],
        ops={op.name: [variant.name for variant in op.variants] for op in catalogue.ops},
    )


def nodes(db: orm.Session, stack_id: str, window: Window = FIRST, *, name: str = "") -> Page[Node]:
    """Those that have it now come first."""
    query = paging.plain(NodeRow).filter_by(stack_id=known(db, stack_id))
    if name:
        query = query.where(NodeRow.name.icontains(name, autoescape=True))
    query = query.order_by(NodeRow.present.desc(), NodeRow.name, NodeRow.cluster)
    return paging.of_query(db, query, window, Node.model_validate)


def count(db: orm.Session) -> int:
    return db.scalar(select(func.count(StackRow.id))) or 0


def row(db: orm.Session, stack_id: str) -> StackRow:
    return db.get_one(StackRow, stack_id)


def known(db: orm.Session, stack_id: str) -> str:
    """The id as it is stored. An unquoted `+` arrives from a query string as a space."""
    if found := db.scalar(select(StackRow.id).filter_by(id=stack_id.replace(" ", "+"))):
        return found
    raise NotFound(f"no stack has the id {stack_id!r}")


def answering(db: orm.Session, own: Sequence[str]) -> list[str]:
    """Of this machine's stacks, those that answer when none is named: its GPUs', or with no GPU its CPU's.

    On a fleet, all do.
    """
    if len(own) < 2 or "gpu" in (db.scalar(select(StackRow.description).filter_by(id=own[-1])) or {}):
        return list(own)
    if db.scalar(select(NodeRow.name).filter_by(stack_id=own[-1]).limit(1)):
        return list(own)
    return list(own[:-1])  # only the last can be the CPU's


def _present(db: orm.Session) -> dict[str, tuple[int, list[str]]]:
    """For each stack, how many nodes have it and the first few. A page needn't read a row for every node."""
    found: dict[str, tuple[int, list[str]]] = {}
    for row in db.execute(_FIRST_NODES):
        found.setdefault(row.stack_id, (row.total, []))[1].append(row.name)
    return found


def _stack(row: Entry, own: Sequence[str], present: Mapping[str, tuple[int, list[str]]]) -> Stack:
    count, names = present.get(row["id"], (0, []))
    return Stack(**row, own=row["id"] in own, node_count=count, nodes=names)

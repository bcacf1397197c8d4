"""One way to page every list, and to fetch one row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, Field
from sqlalchemy import Executable, Select, bindparam, func, orm, select

from kernelgate.service.core.errors import NotFound
from kernelgate.service.core.report import Entry

T = TypeVar("T")

DEFAULT_LIMIT, MAX_LIMIT = 50, 500
MAX_ID = 2**31 - 1  # the most that PostgreSQL's integer holds


class Window(NamedTuple):
    limit: int = DEFAULT_LIMIT
    offset: int = 0


FIRST, ALL = Window(), Window(MAX_ID)


class Page(BaseModel, Generic[T]):
    items: list[T]
    total: int = Field(description="How many match the filters, on all pages.")
    limit: int
    offset: int


def of_list(found: Sequence[T], window: Window) -> Page[T]:
    return of_part(found[window.offset : window.offset + window.limit], len(found), window)


def of_part(items: Sequence[T], total: int, window: Window) -> Page[T]:
    return Page(items=list(items), total=total, limit=window.limit, offset=window.offset)


@functools.cache
def plain(table: Any) -> Select[Any]:
    """A table's columns that aren't deferred, for `rows`."""
    columns = orm.class_mapper(table).column_attrs
    return select(*(column.class_attribute for column in columns if not column.deferred))


def rows(db: orm.Session, query: Executable, **parameters: object) -> list[Entry]:
    """As dictionaries, which are much quicker to read than mapped objects."""
    names = tuple((result := db.execute(query, parameters)).keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def of_query(db: orm.Session, query: Select[Any], window: Window, convert: Callable[[Entry], T]) -> Page[T]:
    part, count = _paged(query)
    total = len(shown := rows(db, part, limit=window.limit, offset=window.offset))
    if window.offset or total == window.limit:
        total = db.scalar(count) or 0
    return of_part([convert(row) for row in shown], total, window)


@functools.lru_cache  # a query takes longer to build than to run, and most lists are asked for with no filter
def _paged(query: Select[Any]) -> tuple[Select[Any], Select[Any]]:
    count = query.with_only_columns(func.count(), maintain_column_froms=True).order_by(None)
    return query.limit(bindparam("limit")).offset(bindparam("offset")), count


def newest_first(table: Any, **values: object) -> Select[Any]:
    """The rows whose columns have these values."""
    return matching(_newest_first(table), **values)


@functools.cache
def _newest_first(table: Any) -> Select[Any]:
    return plain(table).order_by(table.id.desc())


def matching(query: Select[Any], **values: object) -> Select[Any]:
    """A column whose value is None isn't filtered by."""
    given = {name: value for name, value in values.items() if value is not None}
    return query.filter_by(**given) if given else query


def by_id(db: orm.Session, table: Any, number: int, what: str) -> Entry:
    if not 0 < number <= MAX_ID or not (found := rows(db, _by_id(table), id=number)):
        raise NotFound(f"there is no {what} {number}")
    return found[0]


@functools.cache
def _by_id(table: Any) -> Select[Any]:
    columns = orm.class_mapper(table).column_attrs
    return select(*(column.class_attribute for column in columns)).where(table.id == bindparam("id"))

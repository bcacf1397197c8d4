"""The events that people are told about."""

from collections.abc import Collection
from datetime import datetime

from pydantic import BaseModel, Field
from sqlalchemy import orm

from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store.schema import NoticeRow


class Notice(BaseModel):
    id: int
    kind: str
    title: str
    text: str
    at: datetime
    run: int | None = Field(validation_alias="run_id")
    about: dict[str, str | int] | None = Field(
        description="A `source` and maybe its `version`, a `stack` and maybe a `feature` or an `op`, or a `verdict`."
    )


def page(db: orm.Session, window: Window = FIRST, *, kinds: Collection[str] = ()) -> Page[Notice]:
    """Newest first. With no kinds, all."""
    query = paging.newest_first(NoticeRow)
    query = query.where(NoticeRow.kind.in_(kinds)) if kinds else query
    return paging.of_query(db, query, window, Notice.model_validate)

"""The results of compiling a feature's probe for an architecture. An `unknown` is stored, and answers nothing."""

from collections.abc import Mapping, Sequence

from sqlalchemy import orm, select

from kernelgate.service.store.schema import CompileRow
from kernelgate.status import Status


def answers(db: orm.Session, key: Mapping[str, str | None]) -> Sequence[CompileRow]:
    """Those whose columns have these values, oldest first."""
    query = select(CompileRow).filter_by(**key).where(CompileRow.status != Status.UNKNOWN)
    return db.scalars(query.order_by(CompileRow.id)).all()

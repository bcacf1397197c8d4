"""What was found inside releases, and the events that announced them."""

from collections.abc import Collection

from sqlalchemy import orm, select

from kernelgate.service.store.schema import EventRow, InspectionRow, ReleaseRow


def by_release(db: orm.Session) -> dict[int, InspectionRow]:
    return {row.release_id: row for row in db.scalars(select(InspectionRow))}


def events(db: orm.Session, source_ids: Collection[int]) -> list[tuple[EventRow, ReleaseRow]]:
    """Newest first."""
    query = select(EventRow, ReleaseRow).join(ReleaseRow).where(ReleaseRow.source_id.in_(source_ids))
    return [(event, release) for event, release in db.execute(query.order_by(EventRow.at.desc(), EventRow.id.desc()))]

"""Which nodes of a fleet have each stack."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, func, insert, orm, select, update
from sqlalchemy.exc import IntegrityError

from kernelgate.service.store.schema import NodeRow, now

_KEPT = timedelta(days=30)  # a cluster that scales up and down leaves many behind


class Sighting(NamedTuple):
    name: str
    stack_id: str
    address: str
    gpus: int


def record(db: orm.Session, cluster: str, sightings: Sequence[Sighting]) -> None:
    """One look at a whole cluster. It commits."""
    at, mine = now(), NodeRow.cluster == cluster
    rows = [seen._asdict() | {"cluster": cluster, "present": True, "last_seen": at} for seen in sightings]
    db.commit()
    try:
        db.execute(update(NodeRow).where(mine).values(present=False))
        known = set(map(tuple, db.execute(select(NodeRow.name, NodeRow.stack_id).where(mine))))
        for statement, is_known in ((update(NodeRow), True), (insert(NodeRow), False)):
            if batch := [row for row in rows if ((row["name"], row["stack_id"]) in known) == is_known]:
                db.execute(statement, batch)
        db.execute(delete(NodeRow).where(mine, NodeRow.last_seen < at - _KEPT))
        db.commit()
    except IntegrityError:  # another replica has just recorded the same
        db.rollback()


def note_lost(db: orm.Session, cluster: str, name: str) -> None:
    db.execute(update(NodeRow).filter_by(cluster=cluster, name=name).values(present=False))
    db.commit()


def stack_ids(db: orm.Session, cluster: str) -> list[str]:
    """Those that the cluster had at the latest look, the most common first."""
    query = select(NodeRow.stack_id).filter_by(cluster=cluster, present=True).group_by(NodeRow.stack_id)
    return list(db.scalars(query.order_by(func.count().desc(), NodeRow.stack_id)))

"""The results of tuning, and the runs that an unfinished one goes on from."""

from datetime import timedelta

from sqlalchemy import delete, orm, select

from kernelgate.protocol import LAYERS
from kernelgate.service.core.records import OpInfo, VariantInfo
from kernelgate.service.core.tunings import Tuning
from kernelgate.service.store.schema import Json, TuningRow, TuningRunRow, now

RESUMABLE = timedelta(days=1)


def add(db: orm.Session, run: int, tuning: Tuning) -> None:
    """The caller commits, with the flags that it flips."""
    about = {"stack_id": tuning.stack, "workload": tuning.workload, "model": tuning.model}
    db.add(TuningRow(run_id=run, **about, details=tuning.model_dump()))


def newest_first(db: orm.Session, **columns: str) -> list[Tuning]:
    """Those with this `stack_id`, `workload` or `model`."""
    query = select(TuningRow.details).filter_by(**columns).order_by(TuningRow.id.desc())
    return [Tuning.model_validate(details) for details in db.scalars(query)]


def models(db: orm.Session, stack_id: str) -> list[OpInfo]:
    """Each tuned model as pins see it: an op whose variants are the options that have been tried."""
    options: dict[str, set[str]] = {}
    for tuning in newest_first(db, stack_id=stack_id):
        if tuning.model:
            options.setdefault(tuning.model, set()).update(one.option for one in tuning.tried if one.choice != LAYERS)
    return [
        OpInfo(
            name=name,
            version="",
            digest="",
            files=[],
            packages={},
            cases=[],
            variants=[VariantInfo(name=one) for one in sorted(found)],
        )
        for name, found in options.items()
    ]


def kept_runs(db: orm.Session, tuning: str) -> dict[str, Json]:
    """By key. Of two with one key, the later counts."""
    db.execute(delete(TuningRunRow).where(TuningRunRow.at < now() - RESUMABLE))
    db.commit()
    query = select(TuningRunRow).filter_by(tuning=tuning).order_by(TuningRunRow.id)
    return {row.key: row.details for row in db.scalars(query)}


def keep_run(db: orm.Session, tuning: str, key: str, details: Json) -> None:
    db.add(TuningRunRow(tuning=tuning, key=key, details=details))
    db.commit()


def forget_runs(db: orm.Session, tuning: str) -> None:
    """The caller commits."""
    db.execute(delete(TuningRunRow).filter_by(tuning=tuning))

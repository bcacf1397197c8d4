"""The home page's question about the service and one stack: is anything broken?"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import func, orm, select, tuple_

from kernelgate.flags import libraries
from kernelgate.service.reports.queries import alerts
from kernelgate.service.reports.queries.probes import Answer
from kernelgate.service.reports.queries.sources import Source
from kernelgate.service.reports.queries.stacks import Stack
from kernelgate.service.store.schema import CheckRow, FlagRow, FlipRow, PinRow, RunRow, StackRow, now
from kernelgate.status import FAILURES, Status

_LOST_FOR = timedelta(days=30)
_COMMANDS = ("check", "poll", "bench")


class Problem(NamedTuple):
    title: str
    details: str
    link: tuple[str | int, ...] = ()  # the parts of its page's path


def service_problems(db: orm.Session, watchlist_error: str | None, sources: Sequence[Source]) -> Iterator[Problem]:
    if watchlist_error:
        yield Problem("The watchlist's last edit is broken, so the one before is still in use", watchlist_error)
    if error := alerts.health(db).last_error:
        yield Problem("Alerts can't be delivered", error)
    for run in _last_runs(db):
        if run.status == "failed":
            yield Problem(f"The last {run.command} failed", run.error or "", ("runs", run.id))
        for error in (run.summary or {}).get("errors", ()):
            if not error.startswith(tuple(f"{source.source}: " for source in sources if source.failing)):
                yield Problem(f"The last {run.command} met an error", error, ("runs", run.id))
    for state, unwell in (
        ("failing", {source.source: source.last_error for source in sources if source.failing}),
        ("stale", {source.source: source.stale_because for source in sources if source.stale and not source.failing}),
    ):
        if len(unwell) > 2:  # as when the network is down
            yield Problem(f"{len(unwell)} sources are {state}", ", ".join(unwell), ("releases",))
        else:
            yield from (Problem(f"{name} is {state}", why or "", ("releases", name)) for name, why in unwell.items())


def stack_problems(db: orm.Session, stack: Stack, answers: Mapping[str, Answer]) -> Iterator[Problem]:
    for mismatch in mismatches(db, stack.id):
        yield Problem("A library isn't the installed one", mismatch, ("stacks", stack.id))
    recent = select(FlipRow.flag, FlipRow.old, FlipRow.new, FlipRow.reason).where(
        FlipRow.stack_id == stack.id, FlipRow.at > now() - _LOST_FOR
    )
    flips = db.execute(recent.where(FlipRow.bucket.is_(None), FlipRow.action.is_(None)).order_by(FlipRow.id))
    lost = {flip.flag: flip.reason for flip in flips if flip.old is True and flip.new is False}
    for name, answer in answers.items():
        if name in lost and answer.status != Status.SUPPORTED:
            yield Problem(f"{name} was lost", lost[name], ("features", name))
        elif answer.status in FAILURES:
            yield Problem(f"The probe of {name} says {answer.status}", "Its flag is off.", ("features", name))
    yield from _failed_variants(db, stack.id)
    lapsed = select(PinRow).where(PinRow.stack_id == stack.id, PinRow.lapsed.is_not(None))
    for pin in db.scalars(lapsed.order_by(PinRow.id)):
        page = "features" if isinstance(pin.value, bool) else "ops"
        yield Problem(f"The pin of {pin.flag} no longer applies", pin.lapsed or "", (page, pin.flag))


def mismatches(db: orm.Session, stack_id: str) -> list[str]:
    """As the stack's process finds them, from the versions that it reported."""
    packages, loaded = db.execute(select(StackRow.description, StackRow.loaded).filter_by(id=stack_id)).one()
    return libraries.mismatches(packages, loaded)


def _failed_variants(db: orm.Session, stack_id: str) -> Iterator[Problem]:
    """Those of each op's latest version that a check rejected."""
    latest = select(FlagRow.name, FlagRow.version).filter_by(stack_id=stack_id)
    query = select(CheckRow.name, CheckRow.variant, CheckRow.status, CheckRow.case, CheckRow.reason)
    query = query.filter_by(stack_id=stack_id, retired=False).where(CheckRow.status.in_(FAILURES))
    rows = db.execute(query.where(tuple_(CheckRow.name, CheckRow.version).in_(latest)).order_by(CheckRow.id.desc()))
    for (name, variant), row in sorted({(row.name, row.variant): row for row in rows}.items()):
        details = f"It doesn't run. {row.status.capitalize()} on {row.case}: {row.reason}"
        yield Problem(f"The variant {variant} of {name} failed its check", details, ("ops", name))


def _last_runs(db: orm.Session) -> Sequence[RunRow]:
    ended = (RunRow.status.in_(("done", "failed")), RunRow.command.in_(_COMMANDS))
    last = select(func.max(RunRow.id)).where(*ended).group_by(RunRow.command)
    return db.scalars(select(RunRow).where(RunRow.id.in_(last)).order_by(RunRow.id.desc())).all()

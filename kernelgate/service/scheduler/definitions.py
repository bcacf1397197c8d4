"""Which schedules there are, by the watchlist, and what each is about."""

import hashlib
import json
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import orm

from kernelgate.service.config import cron
from kernelgate.service.config.watchlist import Watchlist
from kernelgate.service.pipeline.upgrades.attempt import DEFERRED
from kernelgate.service.reports.queries import releases
from kernelgate.service.store import schedules
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import now
from kernelgate.service.workspace import Workspace

NIGHTLY, STABLE, BENCHMARK, STACK, WATCHLIST = "nightly", "stable", "benchmark", "stack", "watchlist"
_SOURCE = "source:"
_PERIODIC = {
    NIGHTLY: "Try the newest nightlies against the installed stack",
    STABLE: "Check the installed stack, and try each newer stable release",
    BENCHMARK: "Benchmark everything, try the newest stable releases together, and write a report",
}
_marked: Memo[dict[str, str]] = Memo()


class Definition(NamedTuple):
    description: str
    every: str | None
    mark: str = ""  # a hash of what it is about; it is due at once when this changes
    on: bool = True


def by_name(workspace: Workspace, stack_mark: str) -> dict[str, Definition]:
    watchlist, found, come_of_age = workspace.watchlist, {}, _come_of_age(workspace.db)
    marks = _marked.get(workspace.db, None, watchlist, lambda: _marks(watchlist))
    for name, description in _PERIODIC.items():
        every = getattr(watchlist.schedule, name)
        found[name] = Definition(description, every, on=every != cron.OFF)
    for name, source in watchlist.sources.items():
        tried = source.try_ and source.kind in ("index", "folder")
        description = f"Poll {name}{', and try its newest release' if tried else ''}"
        readable = source.is_local or not workspace.options.offline
        mark = marks[_SOURCE + name] + come_of_age.get(name, "")
        found[_SOURCE + name] = Definition(description, source.every, mark, readable)
    return found | {
        STACK: Definition("Check the installed stack when it changes", None, stack_mark, on=bool(stack_mark)),
        WATCHLIST: Definition("Check the watchlist's features and ops when it is edited", None, marks[WATCHLIST]),
    }


def source_of(name: str) -> str | None:
    """The source that a schedule polls, if it is a source's own."""
    return name.removeprefix(_SOURCE) if name.startswith(_SOURCE) else None


def nightly_sources(workspace: Workspace) -> set[str]:
    """The sources that `nightly` covers. `stable` covers the rest."""
    watched, listed = workspace.watchlist.sources, releases.listed(workspace)
    seen = {name for name in listed if any(release.channel == "nightly" for release in listed[name])}
    return seen | {name for name, source in watched.items() if "nightly" in (source.url or "")}


def mark_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _marks(watchlist: Watchlist) -> dict[str, str]:
    return {WATCHLIST: mark_of(watchlist.model_dump(exclude={"sources", "alerts", "schedule"}))} | {
        _SOURCE + name: mark_of([source.model_dump(exclude={"every", "url"}), (source.url or "").rpartition("@")[2]])
        for name, source in watchlist.sources.items()
    }


def _come_of_age(db: orm.Session) -> dict[str, str]:
    """For each source, when a release that had to wait last became old enough. That makes the source due."""
    waits = schedules.waiting_releases(db, DEFERRED)
    return {source: until for until, source in waits if datetime.fromisoformat(until) <= now()}

"""Schedules in words, where the API has their names and cron lines."""

import functools

from cronsim import CronSim

from kernelgate.service.config import cron
from kernelgate.service.scheduler import definitions
from kernelgate.service.scheduler.definitions import BENCHMARK, NIGHTLY, STABLE, STACK, WATCHLIST
from kernelgate.service.scheduler.schedules import Schedule
from kernelgate.service.store.schema import now
from kernelgate.service.workspace import Workspace

_TITLES = {
    NIGHTLY: "Nightly builds",
    STABLE: "Stable releases",
    BENCHMARK: "Full benchmark",
    STACK: "New or changed stack",
    WATCHLIST: "New or edited watchlist",
}
_WORD_OF = {line: word for word, line in cron.NAMED.items()}


def title(name: str) -> str:
    return _TITLES.get(name) or f"Source {definitions.source_of(name) or name}"


def how_often(schedule: Schedule) -> str:
    if schedule.cron:
        return _in_words(schedule.cron)
    if schedule.name in (STACK, WATCHLIST):
        return "On each change"
    return "Off, as the service is offline" if definitions.source_of(schedule.name) else "Off"


def at_what_time(schedule: Schedule) -> str:
    """What `how_often` leaves out."""
    if not schedule.cron:
        return ""
    return f"{_explained(schedule.cron)}, {schedule.timezone}" if schedule.cron in _WORD_OF else schedule.timezone


def due(why: str) -> str:
    """A scheduled run's `why`, with its schedules' titles."""
    names = why.removeprefix("due: ").split(", ")
    polled = sum(bool(definitions.source_of(name)) for name in names)
    if polled > 3:
        return ", ".join([*(title(name) for name in names if name in _TITLES), f"{polled} sources"])
    return ", ".join(map(title, names))


def polls(workspace: Workspace) -> dict[str, str]:
    """How often each source is read: by its own schedule, and by the one that covers its kind of release."""
    watchlist, nightly, found = workspace.watchlist, definitions.nightly_sources(workspace), {}
    for name, source in watchlist.sources.items():
        covering = watchlist.schedule.nightly if name in nightly else watchlist.schedule.stable
        words = dict.fromkeys(_in_words(cron.line(every)) for every in (source.every, covering) if every != cron.OFF)
        found[name] = "; also ".join(word[0].lower() + word[1:] if index else word for index, word in enumerate(words))
        if workspace.options.offline and source.kind != "folder":
            found[name] = "Off, as the service is offline"
    return found


def _in_words(line: str) -> str:
    return _WORD_OF[line].capitalize() if line in _WORD_OF else _explained(line)


@functools.lru_cache
def _explained(line: str) -> str:
    return CronSim(line, now()).explain()

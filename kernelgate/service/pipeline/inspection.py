"""Looking inside the releases that polling found: which watched names each has, and what it added and removed."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from packaging.version import Version

from kernelgate.service.run import Run
from kernelgate.service.store import database, inspections, releases, sources
from kernelgate.service.store.schema import EventRow, InspectionRow, ReleaseRow
from kernelgate.service.upstream import locate
from kernelgate.service.upstream.contents.release import Contents, ContentsError, Wheel, broken, diff, look
from kernelgate.service.upstream.sources.kinds import index
from kernelgate.service.workspace import Workspace

_HISTORY = 10  # stable releases to go back over, for a source with no `since`
_PATIENCE = 8  # seconds of failures: one bad wheel stops nothing, but a host that is down isn't waited on for each


class Item(NamedTuple):
    source: str
    release: ReleaseRow
    found: InspectionRow | None
    due: bool  # it should have been looked inside


@dataclass
class History:
    """One package's releases that have a wheel, oldest first, and the symbols that are watched in it."""

    package: str
    items: list[Item] = field(default_factory=list)
    symbols: dict[str, str] = field(default_factory=dict)  # by feature

    def before(self, item: Item) -> Item | None:
        """What a release is compared with: the stable one before it, or for a nightly the last that was looked at."""
        earlier = [other for other in self.items[: self.items.index(item)] if other.found or other.due]
        channels = ("stable", "nightly") if item.release.channel == "nightly" else ("stable",)
        return next((other for other in reversed(earlier) if other.release.channel in channels), None)


def histories(workspace: Workspace) -> dict[str, History]:
    watchlist, db = workspace.watchlist, workspace.db
    by_version: dict[str, dict[Version, Item]] = {}
    inspected = inspections.by_release(db)
    for name, row in sources.rows(db, watchlist.sources).items():
        source = watchlist.sources[name]
        known = [release for release in releases.of(db, row) if release.wheel]
        stable = [r for r in known if r.channel == "stable" and not r.yanked and not r.withdrawn]
        due = [r for r in stable if Version(r.version) >= Version(source.since)] if source.since else stable[:_HISTORY]
        due_ids = {release.id for release in (*due, *releases.front(known))}
        items = by_version.setdefault(watchlist.package_of(name), {})
        for release in known:
            item = Item(name, release, inspected.get(release.id), release.id in due_ids)
            version = Version(release.version)
            items[version] = max(items.get(version, item), item, key=lambda item: (bool(item.found), item.due))
    found = {
        package: History(package, sorted(items.values(), key=lambda item: releases.sort_key(item.release)))
        for package, items in by_version.items()
        if items
    }
    for name, feature in watchlist.features.items():
        if feature.source and feature.symbol and (history := found.get(watchlist.package_of(feature.source))):
            history.symbols[name] = feature.symbol
    return found


def announcements(workspace: Workspace) -> list[tuple[str, EventRow, ReleaseRow]]:
    """Every event of the watchlist's sources, newest first, with the source's name."""
    names = {row.id: name for name, row in sources.rows(workspace.db, workspace.watchlist.sources).items()}
    found = inspections.events(workspace.db, names)
    return [(names[release.source_id], event, release) for event, release in found]


def look_inside(run: Run, *, offline: bool = False) -> None:
    with run.exclusive("poll"):
        wanted = [
            (history, item)
            for history in histories(run.workspace).values()
            for item in history.items
            if item.due and not _is_done(history, item)
        ]
        if wanted:
            run.progress.begin("Looking inside releases", len(wanted))
        inspector = _Inspector(run, offline)
        wasted = dict.fromkeys(run.workspace.watchlist.sources, 0.0)
        for history, item in wanted:
            what, start = f"{history.package} {item.release.version}", time.monotonic()
            try:
                if wasted[item.source] > _PATIENCE:
                    run.report.skip(f"looking inside {what}", "its source's wheels can't be read")
                else:
                    inspector.inspect(history, item)
            except ContentsError as error:
                wasted[item.source] += time.monotonic() - start
                if offline and "://" in (item.release.wheel or {})["location"]:
                    run.report.skip(f"looking inside {what}", "--offline")
                else:
                    run.report.error(f"{what} can't be looked inside: {error}", source=item.source)
            run.progress.advance()


def _is_done(history: History, item: Item) -> bool:
    return item.found is not None and set(history.symbols.values()) <= item.found.subjects.keys()


@dataclass
class _Inspector:
    run: Run
    offline: bool
    _unreadable: set[int] = field(default_factory=set)

    def inspect(self, history: History, item: Item) -> None:
        contents = self._look(item)
        subjects = {symbol: contents.has(symbol) for symbol in history.symbols.values()}
        if row := item.found:
            row.subjects = row.subjects | subjects
        else:
            row = InspectionRow(release_id=item.release.id, subjects=subjects, against=None, added=[], removed=[])
            self._compare(history, item, contents, row)
        database.save(self.run.workspace.db, row)

    def _compare(self, history: History, item: Item, new: Contents, row: InspectionRow) -> None:
        earlier = history.before(item)
        while earlier:
            try:
                old = self._look(earlier)
                break
            except ContentsError:  # a corrupt wheel, or a nightly that has aged off
                earlier = history.before(earlier)
        else:
            return
        row.against, (row.added, row.removed) = earlier.release.version, diff(old, new)
        row.removed += [f"{subject} ({change.replace('_', ' ')})" for subject, change, _ in broken(old, new)]
        if (history.package, Version(item.release.version)) in self._announced:  # the rest only fills in history
            had = {name: old.has(symbol) for name, symbol in history.symbols.items()}
            has = {name: row.subjects[symbol] for name, symbol in history.symbols.items()}
            self.run.report.contents.append(
                {"source": item.source, "package": history.package, "version": item.release.version}
                | {"against": row.against, "added": row.added, "removed": row.removed}
                | {"landed": [name for name in has if has[name] and not had[name]]}
                | {"dropped": [name for name in has if had[name] and not has[name]]}
            )

    @cached_property
    def _announced(self) -> set[tuple[str, Version]]:
        package_of = self.run.workspace.watchlist.package_of
        return {(package_of(name), Version(release.version)) for name, _, release in announcements(self.run.workspace)}

    def _look(self, item: Item) -> Contents:
        wheel = index.with_credentials(Wheel(**item.release.wheel or {}), self.run.workspace.source(item.source))
        try:
            offline = self.offline or item.release.id in self._unreadable  # it isn't waited for twice
            return look(wheel, locate.cache(self.run.workspace.home), offline=offline)
        except ContentsError:
            self._unreadable.add(item.release.id)
            raise

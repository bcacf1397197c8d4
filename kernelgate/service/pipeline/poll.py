"""Polling: every source at once, so that one that is down holds up none of the others."""

import asyncio
import copy
import functools
from collections.abc import Mapping, Sequence

from kernelgate.service.config import source_kinds
from kernelgate.service.config.watchlist import Source
from kernelgate.service.pipeline import leads, source_health
from kernelgate.service.run import Run
from kernelgate.service.store import releases, sources
from kernelgate.service.store.schema import SourceRow, now
from kernelgate.service.upstream.sources import wheel_tags
from kernelgate.service.upstream.sources.api import SourceError, Unchanged, Visit
from kernelgate.service.upstream.sources.versions import Listing
from kernelgate.service.upstream.sources.web import Web

# A listing, None if the source is unchanged, or what went wrong.
Outcome = Listing | None | str
# Raise it when the same reply is to be read differently. Each source is then read anew, though it hasn't changed.
_RULES = 1


def poll(run: Run, names: Sequence[str] = (), *, offline: bool = False) -> None:
    chosen = {name: run.workspace.source(name) for name in names} or run.workspace.watchlist.sources
    if offline and not all(source.is_local for source in chosen.values()):
        run.report.skip("polling", "--offline")
        chosen = {name: source for name, source in chosen.items() if source.is_local}
    if not chosen:
        return
    chosen = dict(sorted(chosen.items(), key=lambda item: source_kinds.load(item[1].kind).rank))
    with run.exclusive("poll"):
        db = run.workspace.db
        rows = sources.rows(db, run.workspace.watchlist.sources, states=True)
        web = Web(sources.rate_limits(db))
        visits = {name: _visit(run, web, rows.get(name)) for name in chosen}
        run.progress.begin("Polling sources", len(chosen))
        outcomes = asyncio.run(_fetch_all(run, web, chosen, visits))

        for name, source in chosen.items():
            outcome = outcomes[name]
            row = rows[name] = rows.get(name) or sources.add(db, name, source)
            if isinstance(outcome, Listing) and outcome.unmatched and not (outcome.releases or releases.of(db, row)):
                outcome = outcome.unmatched
            if isinstance(outcome, str):
                row.last_failure, row.last_error = now(), outcome
                run.report.error(outcome, source=name)
                continue
            if outcome is not None:
                _record(run, name, outcome, rows)
                row.state = visits[name].state | {"rules": _RULES} | wheel_tags.state_of(outcome.releases)
            for warning in visits[name].warnings:
                run.report.error(warning, source=name)
            row.last_success = now()
        sources.record_rate_limits(db, web.closed_until)
        db.commit()
    for name, source in chosen.items():
        if source.kind in ("index", "folder") and (why := source_health.stale_nightly(releases.of(db, rows[name]))):
            run.report.stale.append({"source": name, "why": why})
    if following := {name for name, source in chosen.items() if source.follow_cuda}:
        cuda, stopped = run.workspace.cuda, following & {entry["source"] for entry in run.report.stale}
        run.workspace.follow(cuda.model_copy(update={"ended": cuda.build if stopped else None}))


def _visit(run: Run, web: Web, row: SourceRow | None) -> Visit:
    visit = Visit(web, run.workspace.loaded.path.parent, copy.deepcopy(row.state) if row else {})
    if visit.state.get("rules") != _RULES:
        visit.read_again()
    return visit


def _record(run: Run, name: str, listing: Listing, rows: Mapping[str, SourceRow]) -> None:
    db, package_of, row = run.workspace.db, run.workspace.watchlist.package_of, rows[name]
    package = package_of(name)
    siblings = [rows[other] for other in rows if other != name and package_of(other) == package]
    for kind, release in releases.record(db, row, listing, siblings, reread=row.state.get("rules") != _RULES):
        event = {"kind": kind, "source": name, "version": release.version, "channel": release.channel}
        run.report.releases.append(event)
    sources.rename_posts(db, row, listing.renamed)
    posts = sources.record_posts(db, row, listing.posts)
    if row.last_success is not None:
        run.report.leads += leads.find(run.workspace.watchlist, [(name, post) for post in posts])


async def _fetch_all(
    run: Run, web: Web, chosen: Mapping[str, Source], visits: Mapping[str, Visit]
) -> dict[str, Outcome]:
    async def manifests(rank: int) -> dict[str, dict[str, str]]:
        """Only sources of a lower rank are waited for, so no two wait for each other."""
        found = releases.components(run.workspace.db)
        for name, source in chosen.items():
            if source_kinds.load(source.kind).rank < rank and isinstance(listing := await tasks[name], Listing):
                found |= {release.version: release.components for release in listing.releases if release.components}
        return found

    async def fetch(source: Source, visit: Visit) -> Outcome:
        kind = source_kinds.load(source.kind)
        visit.manifests = functools.partial(manifests, kind.rank)
        try:
            listing: Listing = await kind.fetch(visit, source)
            return listing
        except Unchanged:
            return None
        except SourceError as error:
            return str(error)
        except Exception as error:  # whatever a reply does to a parser stays that source's problem
            return f"its reply couldn't be read ({type(error).__name__})"
        finally:
            run.progress.advance()

    tasks = {name: asyncio.create_task(fetch(source, visits[name])) for name, source in chosen.items()}
    try:
        return dict(zip(tasks, await asyncio.gather(*tasks.values()), strict=True))
    finally:
        await web.aclose()

"""What happened in a period, gathered from the store."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from packaging.version import Version

from kernelgate.flags import graphs
from kernelgate.service.core import pairing
from kernelgate.service.core.errors import BadInput
from kernelgate.service.core.records import RERUNS, Pairing, Purpose
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline import inspection, source_health
from kernelgate.service.reports.queries import benchmarks, flags, scoreboard, stacks, upgrades, verdicts
from kernelgate.service.store.schema import TimingRow, now
from kernelgate.service.upstream import families
from kernelgate.service.upstream.sources import text
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status

_OF_A_FLIP = {"stack", "flag", "bucket", "old", "new", "taken_back", "reason", "action", "who", "pin"}


def start_of(since: str) -> datetime:
    if span := re.fullmatch(r"(\d{1,4}) ?([dw])", since.strip().lower()):
        return now() - timedelta(days=int(span[1]) * (7 if span[2] == "w" else 1))
    if date := text.time(since.strip()):
        return date
    raise BadInput(f"--since: {since!r} is neither a date such as 2026-01-31 nor a span such as 7d or 4w")


def gather(workspace: Workspace, start: datetime) -> Entry:
    histories = inspection.histories(workspace)
    board = scoreboard.rows(workspace)
    flips = flags.history(workspace.db, since=start)
    seen, in_use = sorted(stacks.every(workspace.db), key=lambda stack: stack.id), upgrades.in_use(workspace.db)
    known, answers = {stack.id: stack.description for stack in seen}, upgrades.answers(workspace, in_use, start)
    leads = [lead for row in board for lead in row["leads"] if datetime.fromisoformat(lead["published"]) >= start]
    return {
        "start": start.isoformat(),
        "end": now().isoformat(),
        "decision": upgrades.decision(answers),
        "upgrades": [one.model_dump(mode="json") for one in answers],
        "stacks": known,
        "installed": [stack.id for stack in seen if not stack.candidate],
        "releases": list(_releases(workspace, start, board, histories)),
        "candidates": list(_candidates(workspace, start)),
        "flips": [flip.model_dump(include=_OF_A_FLIP) | {"at": flip.at.isoformat()} for flip in flips],
        "benchmarks": list(_benchmarks(workspace, start, known)),
        "leads": leads,
        "actions": [action for row in board for action in _actions(row)],
        "sources": [row for row in source_health.of_sources(workspace) if row["failing"] or row["stale"]],
    }


def _releases(
    workspace: Workspace, start: datetime, board: list[Entry], histories: dict[str, inspection.History]
) -> Iterator[Entry]:
    by_version = {
        (package, Version(item.release.version)): item
        for package, history in histories.items()
        for item in history.items
    }
    for source, event, release in inspection.announcements(workspace):
        if event.at < start:
            break
        package = workspace.watchlist.package_of(source)
        same = by_version.get((package, Version(release.version))) if event.kind == "new" else None
        found, version = (same.found, same.release.version) if same else (None, release.version)
        mine = [row for row in board if found and row["package"] == package]
        yield {
            "kind": event.kind,
            "source": source,
            "package": package,
            "version": release.version,
            "channel": release.channel,
            "url": release.url,
            "against": found and found.against,
            "added": families.group(found.added if found else [], workspace.watchlist),
            "removed": families.group(found.removed if found else [], workspace.watchlist),
            "landed": [row["feature"] for row in mine if row["first_release"] == version != row["looked_from"]],
            "dropped": [row["feature"] for row in mine if row["dropped_in"] == version],
        }


def _candidates(workspace: Workspace, start: datetime) -> Iterator[Entry]:
    """Each one's latest outcome against each stack."""
    for row in verdicts.latest(workspace.db, start):
        yield {
            "candidate": row.candidate,
            "against": row.against,
            "ops": row.ops,
            "status": row.status,
            "answer": row.answer,
            "regression": row.regression,
            "outcome": row.reason or row.summary,
        }


def _benchmarks(workspace: Workspace, start: datetime, described: dict[str, dict[str, str]]) -> Iterator[Entry]:
    """A rerun against the choice before it; and a `bench` against the last one on the same device, on any stack."""
    earlier: dict[tuple[str, ...], tuple[TimingRow, Pairing]] = {}
    latest: dict[tuple[str, ...], Entry] = {}
    for row in benchmarks.measured(workspace.db):
        new, stack = pairing.stored(row.pairing or {}), described[row.stack_id]
        device = stack.get("gpu") or stack["cpu"]
        key = (row.purpose, row.stack_id if row.purpose in RERUNS else device, row.name, row.case, row.variant)
        against: Entry = {}
        if row.purpose in RERUNS:
            against = {"old": row.rival, "old_microseconds": new.rival_microseconds, "speedup": new.speedup}
            against |= {"low": new.low, "high": new.high, "interleaved": True}
        elif key in earlier:
            before, old = earlier[key]
            where = "" if before.stack_id == row.stack_id else f" on {before.stack_id}"
            against = {"old": f"{row.variant}{where}, {before.at:%Y-%m-%d}", "old_microseconds": old.microseconds}
            against |= {"speedup": old.microseconds / new.microseconds, "low": None, "high": None, "interleaved": False}
        earlier[key] = row, new
        if against and row.at >= start:
            case = row.case + graphs.SUFFIX * (row.purpose == Purpose.GRAPH_RERUN)
            about = {"stack": row.stack_id, "op": row.name, "case": case, "new": row.variant}
            latest[key] = about | {"microseconds": new.microseconds} | against
    yield from latest.values()


def _actions(row: Entry) -> Iterator[Entry]:
    """An action is open from when its feature lands until it is taken out of the watchlist."""
    if Status.SUPPORTED in row["stacks"].values():
        why = "it is supported here"
    elif row["first_release"] not in (None, row["looked_from"]) and not row["dropped_in"]:
        why = f"it came in {row['package']} {row['first_release']}"
    else:
        return
    for action in row["actions"]:
        yield {"priority": row["priority"], "feature": row["feature"], "action": action, "why": why}

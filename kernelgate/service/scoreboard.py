"""For each feature: which release first has it, which dropped it, and what each stack's probe said."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from kernelgate.service import explain, inspection, leads, survey
from kernelgate.service.inspection import History
from kernelgate.service.installed import Installed
from kernelgate.service.report import Entry
from kernelgate.service.session import Session
from kernelgate.status import Status

PRIORITIES = ("high", "medium", "low")


def rows(session: Session, histories: Mapping[str, History]) -> list[Entry]:
    """From what is stored, by priority."""
    mentions = leads.stored(session)
    probed: dict[str, dict[str, str]] = {}
    for target in explain.known_stacks(session, here=False):
        for info in target.catalogue.features:
            if row := target.evidence.probe(info):
                probed.setdefault(info.name, {})[target.stack.id] = row.status

    found, features = [], session.watchlist.features
    for pattern, feature in features.items():
        members = [name for name in probed if fnmatchcase(name, pattern) and name not in features]
        if not members or any(lead["feature"] == pattern for lead in mentions):
            members.insert(0, pattern)
        package = session.watchlist.package_of(feature.source) if feature.source else None
        in_releases = _in_releases(histories.get(package or ""), feature.symbol)
        for name in members:
            stacks = probed.get(name, {})
            found.append(
                {"feature": name, "status": _status(in_releases, list(stacks.values())), **in_releases}
                | feature.model_dump(include={"source", "symbol", "priority", "why", "actions"})
                | {
                    "package": package,
                    "stacks": stacks,
                    "leads": [lead for lead in mentions if lead["feature"] == name],
                }
            )
    return sorted(found, key=lambda row: PRIORITIES.index(row["priority"]))


def with_installed(session: Session) -> list[Entry]:
    """The rows, with whether the user's torch brings each feature's name."""
    stack, found = survey.stacks(session, session.installed)[0], rows(session, inspection.histories(session))
    installed = Installed(stack.description, session.locator)
    for row in found:
        row["installed"] = installed.has(row["package"], row["symbol"]) if row["package"] and row["symbol"] else None
        if row["installed"] is None and (status := row["stacks"].get(stack.id, Status.UNKNOWN)) != Status.UNKNOWN:
            row["installed"] = status != Status.ABSENT
    return found


def _in_releases(history: History | None, symbol: str | None) -> Entry:
    looked = [
        (item.release, bool(item.found.subjects[symbol]))
        for item in (history.items if history and symbol else [])
        if item.found and symbol in item.found.subjects and not item.release.yanked and not item.release.withdrawn
    ]
    # Stable releases tell the story. A nightly or a candidate counts only while it leads them.
    last_stable = max((at for at, (release, _) in enumerate(looked) if release.channel == "stable"), default=-1)
    story = [(r.version, has) for at, (r, has) in enumerate(looked) if r.channel == "stable" or at > last_stable]
    having = [at for at, (_, has) in enumerate(story) if has]
    first = story[having[0]][0] if having else None
    dropped = story[having[-1] + 1][0] if having and having[-1] + 1 < len(story) else None
    if not story:
        words = ""
    elif not having:
        words = f"in none up to {story[-1][0]}"
    else:
        words = f"since {first}" + " or before" * (having[0] == 0) + (f"; dropped in {dropped}" if dropped else "")
    return {
        "first_release": first,
        "dropped_in": dropped,
        "looked_from": story[0][0] if story else None,
        "looked_to": story[-1][0] if story else None,
        "releases": words,
    }


def _status(in_releases: Entry, on_stacks: Sequence[str]) -> str:
    """What the latest stack to try it found; failing that, whether the newest release has the name."""
    if tried := [status for status in on_stacks if status not in (Status.UNKNOWN, Status.ABSENT)]:
        return tried[0]
    if in_releases["first_release"] and not in_releases["dropped_in"]:
        return Status.DECLARED
    return Status.ABSENT if in_releases["looked_to"] or Status.ABSENT in on_stacks else Status.UNKNOWN

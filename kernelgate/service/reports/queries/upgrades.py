"""One answer for each release: upgrade, wait or unfinished. The report, alerts, the API and the dashboard read it here.

A release may have been tried several times, in whole or in part, or not at all, and may since have been installed.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import bindparam, orm, select

from kernelgate.service.core import markup
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline.upgrades.attempt import TRIED
from kernelgate.service.pipeline.upgrades.verdict import REGRESSIONS, Answer
from kernelgate.service.pipeline.workload_choice import TYPED
from kernelgate.service.reports.queries import paging, releases, stacks, verdicts
from kernelgate.service.reports.queries.stacks import Stack
from kernelgate.service.reports.queries.verdicts import Standing, VerdictDetail, is_newer
from kernelgate.service.store.schema import AttemptRow, StackRow, now
from kernelgate.service.workspace import Workspace

RECENT = timedelta(days=30)
_MOST_ATTEMPTS = 8  # at one candidate, that are weighed
_ORDER = ("wait", "upgrade", "unfinished", "untried", "yanked", "withdrawn", "installed", "older")
_ATTEMPTS = select(AttemptRow.candidate, AttemptRow.id, AttemptRow.against).order_by(AttemptRow.id.desc())
_PACKAGES = select(StackRow.catalogue["installed"]).filter_by(id=bindparam("id"))
_Installed = Mapping[str, Mapping[str, str]]  # by stack and package


class Upgrade(BaseModel):
    candidate: str = Field(description="As `triton==3.7.1`.")
    against: list[str] = Field(description="The installed stacks that the answer is for.")
    answer: Answer
    standing: Standing = Field(description="Only a `newer` release is an upgrade.")
    summary: str = Field(description="The answer and its main reasons, in a sentence or two.")
    verdict: VerdictDetail | None = Field(description="The attempt that it rests on. Null if there has been none.")
    source: str | None = Field(default=None, description="One that lists it, if there has been no attempt.")

    @property
    def name(self) -> str:
        return self.candidate.replace("==", " ")

    @property
    def outcome(self) -> Answer | Standing | Literal["untried"]:
        """What it is called in a list."""
        return self.standing if self.standing != "newer" else self.answer if self.verdict else "untried"


def in_use(db: orm.Session) -> list[Stack]:
    """The installed stacks that a fleet has now, and for each other device the one that was seen last, lately."""
    installed = [stack for stack in stacks.every(db) if not stack.candidate]
    installed = [stack for stack in installed if stack.node_count or stack.last_seen > installed[0].last_seen - RECENT]
    last = {stack.description.get("gpu") or stack.description.get("cpu"): stack.id for stack in reversed(installed)}
    return [stack for stack in installed if stack.node_count or stack.id in last.values()]


def answers(
    workspace: Workspace, chosen: Sequence[Stack], since: datetime | None = None, most: int | None = None
) -> list[Upgrade]:
    """For the releases tried on these stacks since then, and each package's newest however long ago, or untried.

    `most` limits how many of the former are read. The releases to wait with come first, and then those to upgrade to.
    """
    db, ids, since = workspace.db, {stack.id for stack in chosen}, since or now() - RECENT
    installed = {stack.id: _packages(db, stack) for stack in chosen}
    newest = _newest(workspace, chosen, installed)
    leading = {one.candidate for one in newest}
    recent = select(AttemptRow.candidate).where(AttemptRow.at >= since).correlate(None)
    query = _ATTEMPTS.where(AttemptRow.candidate.in_(leading) | AttemptRow.candidate.in_(recent))
    attempts: dict[tuple[str, str], list[Entry]] = {}
    for row in paging.rows(db, query.add_columns(AttemptRow.at)):
        if ids.intersection(row["against"].split()):
            attempts.setdefault((row["candidate"], row["against"]), []).append(row)
    keys = [key for key, made in attempts.items() if key[0] in leading or made[0]["at"] >= since]
    keys = [key for key in keys if key[0] in leading] + [key for key in keys if key[0] not in leading][:most]
    found = [
        _of_verdict(word, installed) for word in _last_words(db, [[row["id"] for row in attempts[key]] for key in keys])
    ]
    tried = [verdicts.releases_in(one.candidate) for one in found]
    found += [one for one in newest if verdicts.releases_in(one.candidate) not in tried]
    return sorted(found, key=lambda one: _ORDER.index(one.outcome))


def of_release(db: orm.Session, candidate: str, stack: Stack | None) -> Upgrade | None:
    """The answer on this stack, or else on the stacks that it was last tried on. None if it never was."""
    return next(iter(_of_releases(db, [candidate], stack)), None)


def answering(db: orm.Session, candidates: Iterable[str], stack: Stack | None) -> dict[str, VerdictDetail]:
    """For each of these that has been tried, the verdict that answers for it, as that stands now."""
    found = _of_releases(db, list(candidates), stack)
    return {one.candidate: one.verdict.model_copy(update={"standing": one.standing}) for one in found if one.verdict}


def _of_releases(db: orm.Session, candidates: Sequence[str], stack: Stack | None) -> list[Upgrade]:
    attempts: dict[str, list[tuple[int, str]]] = {}
    for candidate, number, against in db.execute(_ATTEMPTS.where(AttemptRow.candidate.in_(candidates))):
        attempts.setdefault(candidate, []).append((number, against))
    groups = []
    for made in attempts.values():
        chosen = next((against for _, against in made if stack and stack.id in against.split()), made[0][1])
        groups.append([number for number, against in made if against == chosen])
    installed = {stack.id: _packages(db, stack)} if stack and groups else {}
    return [_of_verdict(word, installed) for word in _last_words(db, groups)]


def last_word(db: orm.Session, newest_first: Sequence[int]) -> VerdictDetail | None:
    """Of some attempts at one candidate against the same stacks, the one that answers for it."""
    return next(_last_words(db, [newest_first]), None)


def _last_words(db: orm.Session, groups: Sequence[Sequence[int]]) -> Iterator[VerdictDetail]:
    found = verdicts.whole(db, [number for group in groups for number in group[:_MOST_ATTEMPTS]])
    for group in groups:
        word = None
        for verdict in (found[number] for number in reversed(group[:_MOST_ATTEMPTS])):
            if not verdicts.is_mistaken(db, verdict) and (word is None or _overrules(verdict, word)):
                word = verdict
        if word:
            yield word


def decision(found: Sequence[Upgrade]) -> str:
    """The answer to "Can we upgrade?", in one line."""

    def named(*outcomes: str) -> list[str]:
        return list(dict.fromkeys(one.name for one in found if one.outcome in outcomes))

    no, unknown = named("wait"), named("unfinished", "untried")
    yes = [name for name in named("upgrade") if name not in (*no, *unknown)]  # it may differ from stack to stack
    parts = [
        f"{words} {names[0] if len(names) == 1 else markup.count(len(names), 'release')}"
        for words, names in (("Yes, to", yes), ("Not to", no), ("Not known yet for", unknown))
        if names
    ]
    return ". ".join(parts) or ("There is no newer release to upgrade to" if found else "Nothing newer has been tried")


def _overrules(later: VerdictDetail, earlier: VerdictDetail) -> bool:
    """A regression stands until what showed it is run again, and a part doesn't overrule the whole."""
    new, old = later.findings, earlier.findings
    regressions = [finding for kind in REGRESSIONS for finding in old[kind]]
    if later.status != TRIED and regressions:
        return False
    if old["regression"] and not regressions and not new["regression"] and (new["code"] or {}).get("error"):
        return False  # its lines weren't read again
    if new["regression"] or later.status != TRIED or earlier.status != TRIED:
        return True
    failed, ran = {finding["workload"] for finding in regressions if "workload" in finding}, new["covered"]["workloads"]
    # A declared workload may have been renamed or dropped since, but no run of those says anything of a typed command.
    if (failed and not ran) or (TYPED in failed and TYPED not in ran):
        return False
    has_ops = not later.ops or bool(earlier.ops and set(earlier.ops) <= set(later.ops))
    return has_ops and set(new["left_out"]) <= set(old["left_out"])


def _of_verdict(verdict: VerdictDetail, installed: _Installed) -> Upgrade:
    about = {name: getattr(verdict, name) for name in ("candidate", "against", "answer", "standing", "summary")}
    if verdict.standing == "newer" and (standing := _since_installed(verdict, installed)):
        what = "Installed: it is what you have now" if standing == "installed" else "Older: you have a later release"
        about |= {"standing": standing, "summary": f"{what}."}
    return Upgrade(**about, verdict=verdict)


def _since_installed(verdict: VerdictDetail, installed: _Installed) -> Standing | None:
    """A stack keeps its id, and so its verdicts, when a package that isn't part of that id is upgraded."""
    named, changed, leads = verdicts.releases_in(verdict.candidate), verdict.findings["changed"], []
    for stack, (package, version) in itertools.product(verdict.against, named):
        has = installed.get(stack, {}).get(package)
        if has is None or has == changed.get(package, {}).get("old") or is_newer(str(version), has):
            return None
        leads.append(is_newer(has, str(version)))
    return None if not leads else "older" if any(leads) else "installed"


def _newest(workspace: Workspace, chosen: Sequence[Stack], installed: _Installed) -> list[Upgrade]:
    """Each source's latest release where it is newer than a stack's, as if it hadn't been tried."""
    watchlist, found = workspace.watchlist, dict[str, Upgrade]()
    listed = releases.listed(workspace)
    for source in sorted(listed, key=lambda name: watchlist.sources[name].kind not in ("index", "folder")):
        package, live = watchlist.package_of(source), [release for release in listed[source] if release.live]
        if not (latest := next((one for one in live if one.channel == "stable"), next(iter(live), None))):
            continue
        has = {stack.id: (stack.description | dict(installed[stack.id])).get(package, "") for stack in chosen}
        if behind := {stack: version for stack, version in has.items() if is_newer(latest.version, version)}:
            summary = f"Unfinished: it hasn't been tried. You have {' or '.join(dict.fromkeys(behind.values()))}."
            about = {"candidate": f"{package}=={latest.version}", "summary": summary, "source": source}
            untried = Upgrade(**about, against=list(behind), answer="unfinished", standing="newer", verdict=None)
            found.setdefault(untried.candidate, untried)
    return list(found.values())


def _packages(db: orm.Session, stack: Stack) -> dict[str, str]:
    """What its environment had at the last look."""
    return db.scalar(_PACKAGES, {"id": stack.id}) or {}

"""What each attempt at a candidate found, and the answer that it gives now. Every view of a verdict reads it here."""

import contextlib
import functools
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from packaging.utils import parse_wheel_filename
from packaging.version import Version
from pydantic import BaseModel, Field
from sqlalchemy import Executable, Text, bindparam, cast, orm, select

from kernelgate.service.core import markup
from kernelgate.service.core.errors import NotFound
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline.upgrades import reasons, verdict_text
from kernelgate.service.pipeline.upgrades.attempt import FAILED, TRIED
from kernelgate.service.pipeline.upgrades.verdict import Answer, Verdict, concluded
from kernelgate.service.reports.queries import paging
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.store import json_text
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import AttemptRow, ReleaseRow, RunRow, SourceRow

Standing = Literal["newer", "installed", "older", "yanked", "withdrawn"]
Listings = dict[tuple[str, Version], Standing]  # by package and version
_KEPT = 128  # verdicts in memory, since a page shows many, and each is slow to read and put in words
_IDS = select(AttemptRow.id).order_by(AttemptRow.id.desc())
_CHOSEN = paging.plain(AttemptRow).where(AttemptRow.id.in_(bindparam("ids"))).order_by(AttemptRow.id.desc())
_WHOLE = _CHOSEN.add_columns(cast(AttemptRow.details, Text).label("text"))
# The database picks out a few keys, so that a verdict that has its answer stored isn't loaded whole.
_BRIEF = _CHOSEN.add_columns(
    AttemptRow.details["answer"].as_string().label("answer"),
    *(AttemptRow.details[key].as_boolean().label(key) for key in ("regression", "complete")),
    *(AttemptRow.details[key].label(key) for key in ("changed", "left_out")),
)
# Naming every source lets the database use its index of sources and versions.
_NAMED = select(ReleaseRow.version).where(
    ReleaseRow.source_id.in_(select(SourceRow.id)), ReleaseRow.version.in_(bindparam("versions"))
)
_LISTED = _NAMED.add_columns(ReleaseRow.wheel["filename"].as_string(), ReleaseRow.yanked, ReleaseRow.withdrawn)
_PULLED = _LISTED.where(ReleaseRow.version.in_(_NAMED.where(ReleaseRow.yanked | ReleaseRow.withdrawn).correlate(None)))


class VerdictSummary(BaseModel):
    id: int
    run: int
    candidate: str = Field(description="As `triton==3.7.1`.")
    against: list[str] = Field(description="The installed stacks that it was compared with.")
    ops: list[str] = Field(description="The ops that it was limited to, if it was.")
    status: Literal["tried", "failed", "deferred"]
    answer: Answer = Field(description="`upgrade` only if all ops and workloads were compared, and it is still listed.")
    standing: Standing = Field(description="Only a `newer` release is an upgrade.")
    reason: str
    regression: bool | None = Field(description="Whether anything broke, was lost or got worse. Null unless tried.")
    complete: bool | None = Field(description="Whether all that should have been compared was. Null unless tried.")
    at: datetime


class VerdictDetail(VerdictSummary):
    summary: str = Field(description="The answer and its main reasons, in a sentence or two.")
    sections: list[reasons.Section] = Field(description="All the reasons, as the report and the dashboard list them.")
    details: dict[str, Any] = Field(description="If it was tried, what `kernelgate try --json` prints.")

    @property
    def findings(self) -> Entry:
        """`details` in the form of a verdict, also where the release was only read, and not run."""
        return self.details if self.status == TRIED else _unrun(vars(self), self.details)


_details: Memo[VerdictDetail] = Memo()


def page(
    db: orm.Session,
    window: Window = FIRST,
    *,
    candidate: str | None = None,
    status: str | None = None,
    runs: Sequence[int] | None = None,
) -> Page[VerdictSummary]:
    """Newest first."""
    query = paging.matching(_IDS, candidate=candidate, status=status)
    query = query if runs is None else query.where(AttemptRow.run_id.in_(runs))
    shown = paging.of_query(db, query, window, lambda row: row["id"])
    rows = _read(db, _BRIEF, shown.items)
    unanswered = _read(db, _WHOLE, [row["id"] for row in rows if not row["answer"]])
    loaded = {row["id"]: _findings(row, json_text.loads(row["text"])) for row in unanswered}
    listings = _listings(db, [row["candidate"] for row in rows])
    return paging.of_part([_summary(row, loaded.get(row["id"], row), listings) for row in rows], shown.total, window)


def one(db: orm.Session, number: int) -> VerdictDetail:
    if not 0 < number <= paging.MAX_ID or not (found := whole(db, [number])):
        raise NotFound(f"there is no verdict {number}")
    return found[number]


def whole(db: orm.Session, numbers: Sequence[int]) -> dict[int, VerdictDetail]:
    """By id, in two queries however many they are. They are shared, so nobody may change one."""
    rows, found = _read(db, _WHOLE, numbers), {}
    listings = _listings(db, [row["candidate"] for row in rows])
    for row in rows:
        stamp = row | {"text": hash(row["text"])}, [listings.get(one) for one in releases_in(row["candidate"])]
        found[row["id"]] = _details.get(db, row["id"] % _KEPT, stamp, functools.partial(_detail, row, listings))
    return found


def _read(db: orm.Session, query: Executable, numbers: Sequence[int]) -> list[Entry]:
    return paging.rows(db, query, ids=numbers) if numbers else []


def _detail(row: Entry, listings: Listings) -> VerdictDetail:
    # A file's name can hold half a surrogate pair, which can't be sent as UTF-8.
    stored = json.loads(json.dumps(json_text.loads(row["text"]), ensure_ascii=False).encode(errors="replace"))
    findings = _findings(row, stored)
    found = _summary(row, findings, listings)
    judged = findings | {"unfinished": [*findings["unfinished"], *_limits(row, findings)]}
    details = findings if row["status"] == TRIED else stored
    words = _in_words(found, judged)
    return VerdictDetail(**dict(found), summary=words, sections=reasons.sections(judged), details=details)


def latest(db: orm.Session, since: datetime) -> list[VerdictDetail]:
    """The last of each candidate against the same stacks and for the same ops."""
    rows = db.execute(paging.plain(AttemptRow).where(AttemptRow.at >= since).order_by(AttemptRow.id))
    last = list({(row.candidate, row.against, *row.ops): row.id for row in rows}.values())
    found = whole(db, last)
    return [found[number] for number in last if not is_mistaken(db, found[number])]


def is_mistaken(db: orm.Session, verdict: VerdictDetail) -> bool:
    """Whether it is a `try` of something that couldn't be installed or read, and that no source lists."""
    if verdict.status != FAILED or (verdict.details.get("code") or {}).get("upgrades"):
        return False
    is_typed = db.scalar(select(RunRow.command).filter_by(id=verdict.run)) == "try"
    named = releases_in(verdict.candidate)
    return is_typed and not (named and _listings(db, [verdict.candidate], _LISTED).keys() >= set(named))


@functools.lru_cache(maxsize=4096)
def releases_in(candidate: str) -> tuple[tuple[str, Version], ...]:
    """Each package and version that a candidate's label names. An interpreter's path or a range names none."""
    found: list[tuple[str, Version]] = []
    for word in candidate.split():
        with contextlib.suppress(ValueError):
            package, _, version = word.partition("==")
            found.append(parse_wheel_filename(word)[:2] if word.endswith(".whl") else (package, Version(version)))
    return tuple(found)


def _findings(row: Entry, details: Entry) -> Entry:
    return concluded(details) if row["status"] == TRIED else _unrun(row, details)


def _unrun(attempt: Entry, details: Entry) -> Entry:
    size = details.get("bytes")
    amount = f", with at least {size / 1e9:.1f} GB to download" if size and size >= 1e8 else ""
    why = attempt["reason"] or f"it takes a full environment{amount}; kernelgate check --full builds it"
    gap = f"it couldn't be tried: {why}" if attempt["status"] == FAILED else f"it hasn't been run: {why}"
    verdict = Verdict(attempt["candidate"], "", {}, code=details.get("code")).entry()
    gaps = [gap, *(verdict["unfinished"] if (verdict["code"] or {}).get("error") else ())]
    return verdict | {"answer": "wait" if verdict["regression"] else "unfinished", "unfinished": gaps}


def _limits(row: Entry, findings: Entry) -> list[str]:
    """What keeps a verdict that was asked for in part from answering for the whole release."""
    ops = [f"the comparison was limited to {markup.some(row['ops'])}"] if row["ops"] else []
    return ops + ([f"these workloads weren't run: {markup.some(left)}"] if (left := findings["left_out"]) else [])


def _summary(row: Entry, findings: Entry, listings: Listings) -> VerdictSummary:
    named, is_tried = releases_in(row["candidate"]), row["status"] == TRIED
    pulled = next((listings[key] for key in named if listings.get(key, "newer") != "newer"), None)
    standing = pulled or (_direction(findings["changed"], dict(named)) if is_tried else "newer")
    answer: Answer = "unfinished" if findings["answer"] == "upgrade" and _limits(row, findings) else findings["answer"]
    return VerdictSummary(
        **{name: row[name] for name in ("id", "candidate", "ops", "status", "reason", "at")},
        regression=findings["regression"] if is_tried else None,
        complete=findings["complete"] if is_tried else None,
        run=row["run_id"],
        against=row["against"].split(),
        answer="wait" if pulled else answer,
        standing=standing,
    )


def _direction(changed: Entry, named: dict[str, Version]) -> Standing:
    if not changed:
        return "installed"
    falls = [is_newer(one["old"], one["new"]) for name, one in changed.items() if name in named]
    return "older" if falls and all(falls) else "newer"


@functools.lru_cache(maxsize=4096)
def is_newer(version: str, than: str) -> bool:
    try:
        return Version(Version(version).public) > Version(Version(than).public)
    except (ValueError, TypeError):  # a fleet's several versions, or a package that is new here
        return False


def _listings(db: orm.Session, candidates: Sequence[str], query: Executable = _PULLED) -> Listings:
    """How the sources list the releases that these name. One is yanked if any says so, and withdrawn if all do.

    By default, those that no source has yanked or withdrawn are left out.
    """
    versions = list({str(version) for candidate in candidates for _, version in releases_in(candidate)})
    seen: dict[tuple[str, Version], list[tuple[bool, bool]]] = {}
    for version, wheel, yanked, withdrawn in db.execute(query, {"versions": versions}) if versions else ():
        for package, _ in releases_in(wheel or ""):
            seen.setdefault((package, Version(version)), []).append((yanked, withdrawn))
    return {
        key: "yanked" if any(y for y, _ in marks) else "withdrawn" if all(w for _, w in marks) else "newer"
        for key, marks in seen.items()
    }


def _in_words(found: VerdictSummary, judged: Entry) -> str:
    if found.standing in ("yanked", "withdrawn"):
        also = f", and {verdict_text.losses(judged)}" if judged["regression"] else ""
        return f"Wait: it was {found.standing}{also}."
    if found.standing == "newer":
        return verdict_text.headline(judged | {"answer": found.answer})
    what = "Installed: it is what you have" if found.standing == "installed" else "Older: you have a later release"
    return f"{what}. Compared with yours, {verdict_text.losses(judged)}." if judged["regression"] else f"{what}."

"""Releases, with their notes, their API diffs and their verdicts."""

import functools
import itertools
import string
from datetime import datetime
from typing import Literal, NamedTuple

from packaging.version import Version
from pydantic import BaseModel, Field
from sqlalchemy import bindparam, func, orm, select

from kernelgate.service.config.watchlist import DEFAULT_TAG
from kernelgate.service.core.errors import NotFound
from kernelgate.service.core.report import Entry
from kernelgate.service.reports.queries import paging, verdicts
from kernelgate.service.reports.queries import sources as source_queries
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.reports.queries.verdicts import VerdictSummary
from kernelgate.service.store import sources
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import InspectionRow, PostRow, ReleaseRow, SourceRow
from kernelgate.service.upstream import families
from kernelgate.service.upstream.sources import text
from kernelgate.service.upstream.sources.versions import order
from kernelgate.service.workspace import Workspace

Channel = Literal["stable", "pre", "nightly"]


class Release(BaseModel):
    source: str
    package: str
    version: str
    channel: Channel
    latest: bool = Field(description="Whether it is its source's latest in its channel.")
    yanked: bool
    withdrawn: bool
    published: datetime | None
    first_seen: datetime
    url: str | None
    builds: list[str]
    components: dict[str, str]


class Note(BaseModel):
    """An upstream's own words, as plain text."""

    source: str
    title: str
    text: str
    url: str | None
    published: datetime


class ReleaseDetail(Release):
    notes: list[Note] = Field(description="From any source of the same package.")
    verdicts: list[VerdictSummary] = Field(description="The latest attempts at it, newest first.")


class Diff(BaseModel):
    """What a release's API gained and lost. Names are grouped by the watchlist's families."""

    package: str
    version: str
    against: str | None = Field(description="The release that it was compared with. The oldest has none.")
    added: dict[str, list[str]]
    removed: dict[str, list[str]]
    has: dict[str, bool] = Field(description="Whether it has each watched symbol.")


class Listed(NamedTuple):
    """Enough of a release to order and filter it."""

    id: int
    source: str
    version: str
    channel: str
    live: bool
    time: datetime


# What two spellings of one version may differ in.
_SPELLING = str.maketrans("", "", f"0.-_{string.ascii_letters}")
_COUNTS = select(ReleaseRow.source_id, func.count()).group_by(ReleaseRow.source_id)
# The ids are written into the query, since there may be more of them than it can have parameters.
_CHOSEN = select(*(column for column in paging.plain(ReleaseRow).selected_columns if column.name != "wheel")).where(
    ReleaseRow.id.in_(bindparam("ids", literal_execute=True))
)
_listed: Memo[list[Listed]] = Memo()
_by_date: Memo[list[Listed]] = Memo()


def listed(workspace: Workspace) -> dict[str, list[Listed]]:
    """Each source's releases, highest version first. No database can order versions, so the order is kept."""
    db = workspace.db
    counts = dict(db.execute(_COUNTS).all())
    return {
        name: _listed.get(db, row.id, (row.last_success, counts.get(row.id)), functools.partial(_read, db, row))
        for name, row in sources.rows(db, workspace.watchlist.sources).items()
    }


def page(
    workspace: Workspace,
    window: Window = FIRST,
    *,
    source: str | None = None,
    package: str | None = None,
    channel: str | None = None,
) -> Page[Release]:
    """One source's by version, and several sources' by date; the newest first."""
    if source is not None:
        source_queries.require(workspace, source)
    known = listed(workspace)
    names = {name for name in known if package in (None, workspace.watchlist.package_of(name))}

    def by_date() -> list[Listed]:
        return sorted(itertools.chain(*known.values()), key=lambda release: release.time, reverse=True)

    chosen = (
        _by_date.get(workspace.db, None, list(known.values()), by_date) if source is None else known.get(source, [])
    )
    if package is not None or channel is not None:
        chosen = [release for release in chosen if release.source in names and channel in (None, release.channel)]
    shown = chosen[window.offset : window.offset + window.limit]
    return paging.of_part(_releases(workspace, shown, known), len(chosen), window)


def entries(workspace: Workspace, source: str) -> list[Entry]:
    """All of a source's, as `kernelgate releases` prints them."""
    return [
        release.model_dump(exclude={"source", "package", "first_seen"})
        | {"published": release.published and release.published.isoformat()}
        for release in page(workspace, paging.ALL, source=source).items
    ]


def one(workspace: Workspace, source: str, version: str) -> ReleaseDetail:
    known = listed(workspace)
    [release] = _releases(workspace, [_find(workspace, known, source, version)], known)
    attempts = verdicts.page(workspace.db, candidate=f"{release.package}=={release.version}")
    return ReleaseDetail(**dict(release), notes=_notes(workspace, release), verdicts=attempts.items)


def diff(workspace: Workspace, source: str, version: str) -> Diff | None:
    """None if no source of its package has had this release looked inside."""
    known, package_of = listed(workspace), workspace.watchlist.package_of
    release = _find(workspace, known, source, version)
    same = [
        other.id
        for name in known
        if package_of(name) == package_of(source)
        for other in known[name]
        if _same(other.version, release.version)
    ]
    query = select(InspectionRow).where(InspectionRow.release_id.in_(same)).options(orm.undefer("*"))
    if (row := workspace.db.scalars(query.order_by(InspectionRow.release_id != release.id)).first()) is None:
        return None
    return Diff(
        package=package_of(source),
        version=release.version,
        against=row.against,
        added=families.group(row.added, workspace.watchlist),
        removed=families.group(row.removed, workspace.watchlist),
        has=row.subjects,
    )


def _read(db: orm.Session, source: SourceRow) -> list[Listed]:
    live, time = ~ReleaseRow.yanked & ~ReleaseRow.withdrawn, func.coalesce(ReleaseRow.published, ReleaseRow.first_seen)
    query = select(ReleaseRow.id, ReleaseRow.version, ReleaseRow.channel, live, time).filter_by(source_id=source.id)
    found = [Listed._make((number, source.name, *rest)) for number, *rest in db.execute(query)]
    return sorted(found, key=lambda release: (*order(release.version, release.time), release.id), reverse=True)


def _find(workspace: Workspace, known: dict[str, list[Listed]], source: str, version: str) -> Listed:
    source_queries.require(workspace, source)
    if found := next((release for release in known.get(source, ()) if _same(release.version, version)), None):
        return found
    raise NotFound(f"{source} has no release {version!r}")


def _same(stored: str, other: str) -> bool:
    """As 13.0 and 13.0.0 are. The plain test first, since parsing is slow and it nearly always says no."""
    try:
        return stored.translate(_SPELLING) == other.translate(_SPELLING) and Version(stored) == Version(other)
    except ValueError:
        return False


def _releases(workspace: Workspace, shown: list[Listed], known: dict[str, list[Listed]]) -> list[Release]:
    rows = {row["id"]: row for row in paging.rows(workspace.db, _CHOSEN, ids=[release.id for release in shown])}
    latest = {
        next((one.id for one in known[source] if one.live and one.channel == channel), None)
        for source, channel in {(release.source, release.channel) for release in shown}
    }
    return [
        Release(
            source=release.source,
            package=workspace.watchlist.package_of(release.source),
            latest=release.id in latest,
            components=rows[release.id].pop("components") or {},
            **rows[release.id],
        )
        for release in shown
    ]


def _notes(workspace: Workspace, release: Release) -> list[Note]:
    watchlist, db = workspace.watchlist, workspace.db
    names = {
        row.id: name
        for name, row in sources.rows(db, watchlist.sources).items()
        if watchlist.package_of(name) == release.package and watchlist.sources[name].kind not in ("pulls", "blog")
    }
    wanted = []
    for post in db.execute(
        select(PostRow.id, PostRow.source_id, PostRow.key, PostRow.title).where(PostRow.source_id.in_(names))
    ):
        source = watchlist.sources[names[post.source_id]]
        version = text.tagged_version(source.tag or DEFAULT_TAG, post.key)
        if source.kind == "notes":
            version = post.title.rpartition(" ")[2]
        if version and _same(release.version, version):
            wanted.append(post.id)
    return [
        Note(source=names[row.source_id], title=row.title, text=row.text, url=row.url, published=row.published)
        for row in db.scalars(select(PostRow).where(PostRow.id.in_(wanted)).order_by(PostRow.id))
    ]

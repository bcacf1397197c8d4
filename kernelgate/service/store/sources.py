"""Sources' own rows, their posts, and the hosts that have asked for a rest. Callers commit."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, defer

from kernelgate.service.config.watchlist import Source
from kernelgate.service.store.schema import PostRow, RateLimitRow, SourceRow, now
from kernelgate.service.upstream.sources.versions import Post

_MOST_TEXT = 500_000  # characters kept of one post
_LONGEST_KEY = 2000  # bytes; PostgreSQL can't index much more
_STATELESS = select(SourceRow).options(defer(SourceRow.state))


def rows(db: Session, sources: Mapping[str, Source], *, states: bool = False) -> dict[str, SourceRow]:
    """The rows of those that have been polled. A state may be large, so without `states` each is read when used."""
    stored = {(row.name, row.identity): row for row in db.scalars(select(SourceRow) if states else _STATELESS)}
    return {name: stored[key] for name, source in sources.items() if (key := (name, _identity(source))) in stored}


def add(db: Session, name: str, source: Source) -> SourceRow:
    db.add(row := SourceRow(name=name, identity=_identity(source), state={}))
    db.flush()
    return row


def record_posts(db: Session, source: SourceRow, posts: Sequence[Post]) -> list[PostRow]:
    """Gives those that are new or changed."""
    if not posts:
        return []
    stored = select(PostRow).filter_by(source_id=source.id).where(PostRow.key.in_([_key(post) for post in posts]))
    known, fresh = {row.key: row for row in db.scalars(stored)}, {}
    for post in posts:
        key, title, text = _key(post), _kept(post.title), _kept(post.text)
        if key not in known:
            known[key] = PostRow(source_id=source.id, key=key, published=now())
            db.add(known[key])
        row = known[key]
        if (row.title, row.text) != (title, text):
            fresh[key] = row
        row.title, row.text, row.url, row.published = title, text, post.url, post.published or row.published
    return list(fresh.values())


def rename_posts(db: Session, source: SourceRow, versions: Mapping[str, str]) -> None:
    """Notes whose title ends in a version follow their release to its right one."""
    for row in posts(db, source) if versions else ():
        words, _, version = row.title.rpartition(" ")
        if version in versions:
            row.title = f"{words} {versions[version]}"


def posts(db: Session, source: SourceRow) -> Sequence[PostRow]:
    return db.scalars(select(PostRow).filter_by(source_id=source.id).order_by(PostRow.id)).all()


def rate_limits(db: Session) -> dict[str, float]:
    return {row.host: row.closed_until.timestamp() for row in db.scalars(select(RateLimitRow))}


def record_rate_limits(db: Session, closed_until: Mapping[str, float]) -> None:
    for host, until in closed_until.items():
        db.merge(RateLimitRow(host=host, closed_until=datetime.fromtimestamp(max(until, 0), UTC)))


def _identity(source: Source) -> str:
    address = (source.url or "").rpartition("@")[2].rpartition("://")[2]  # a new password isn't a new source
    package = source.package if source.kind in ("index", "folder") else None
    parts = (
        source.kind,
        package,
        address,
        source.path,
        source.repo,
        source.query,
        source.tag,
        *source.settings.items(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _key(post: Post) -> str:
    key = _kept(post.key)
    return key if len(key.encode()) <= _LONGEST_KEY else hashlib.sha256(key.encode()).hexdigest()


def _kept(text: str) -> str:
    """As it will read back, so that a post that hasn't changed compares equal."""
    return text[:_MOST_TEXT].encode(errors="replace").decode().replace("\0", "")

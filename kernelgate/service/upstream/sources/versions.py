"""From what a source lists to releases: one for each version, in a channel, with an order."""

import contextlib
import functools
import platform
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from packaging.version import Version

from kernelgate.service.upstream.contents.release import Wheel

# Triton's nightlies. PEP 440 calls 3.7.0+git9c288bc5 final, and would sort such builds by their hashes.
_COMMIT = re.compile(r"(git)?[0-9a-f]{7,40}")
# AMD's, as in 2.12.0+rocm7.15.0a20260728. PEP 440 calls that final too, and would put rocm7 above rocm10.
_DAY = re.compile(r"(?:^|\.)(?!g|cu)(?:\d*[a-z]+)?(20\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?)(?:\.|$)")


class Sighting(NamedTuple):
    """A file in an index, or an entry in a feed."""

    version: str
    url: str | None
    published: datetime | None = None
    yanked: bool = False
    wheel: Wheel | None = None
    components: dict[str, str] | None = None  # the versions of what a toolkit release holds
    python: str | None = None  # the file's Requires-Python


@dataclass(frozen=True)
class Release:
    version: str
    channel: str
    builds: list[str]
    yanked: bool
    published: datetime | None
    url: str | None
    wheel: Wheel | None  # the one to look inside
    components: dict[str, str] | None
    tags: list[str]  # of its wheels that aren't yanked, each with any Requires-Python: py3-none-any;>=3.10


class Post(NamedTuple):
    """Words to search for leads: release notes, a pull request, a blog post."""

    key: str
    title: str
    text: str
    url: str | None
    published: datetime | None


@dataclass
class Listing:
    releases: list[Release] = field(default_factory=list)
    complete: bool = False  # so a version that is missing from it was withdrawn
    posts: list[Post] = field(default_factory=list)
    # Of a partial listing: whether a stored release, by its version and time, would be in it if it still stood.
    covers: Callable[[str, datetime | None], bool] = lambda version, published: False
    unmatched: str = ""  # what was there instead of releases; an error, unless the source has shown one before
    relisted: bool = False  # it comes from other pages than the last, so how the two differ is mostly no news
    renamed: dict[str, str] = field(default_factory=dict)  # stored versions that have turned out to be others


def group(sightings: Iterable[Sighting]) -> list[Release]:
    """What isn't a PEP 440 version is left out."""
    groups: dict[Version, list[tuple[Version, Sighting]]] = {}
    for sighting in sightings:
        try:
            full = Version(sighting.version)
        except ValueError:
            continue
        groups.setdefault(_release(full), []).append((full, sighting))
    return [
        Release(
            version=str(version),
            channel=channel(version),
            builds=sorted({full.local for full, _ in members if full.local and not version.local}),
            yanked=all(sighting.yanked for _, sighting in members),
            # A commit is built again when a nightly goes back to it.
            published=(max if is_commit(version) else min)(
                (s.published for _, s in members if s.published), default=None
            ),
            url=(best := max(members, key=_preference)[1]).url,
            wheel=best.wheel,
            components=best.components,
            tags=sorted({_tag(s.wheel, s.python) for _, s in members if s.wheel and not s.yanked}),
        )
        for version, members in groups.items()
    ]


def release_of(version: str) -> Version | None:
    """The release that a file of this version belongs to."""
    try:
        return _release(Version(version))
    except ValueError:
        return None


def channel(release: Version) -> str:
    return "nightly" if release.is_devrelease or release.local else "pre" if release.is_prerelease else "stable"


def order(version: str, time: datetime) -> tuple[Version, bool, str, datetime]:
    """A sort key. Builds of a commit or of a day lead up to their version, and only the time orders commits."""
    return *_rank(version), time


@functools.lru_cache(maxsize=8192)  # the dashboard orders every release again after each poll
def _rank(version: str) -> tuple[Version, bool, str]:
    full = Version(version)
    return Version(full.public), not _is_snapshot(full), _day(full)


def built_on(version: Version) -> datetime | None:
    """The day that a nightly's version names."""
    with contextlib.suppress(ValueError):
        if day := re.match(r"20\d{6}", _day(version) or str(version.dev)):
            return datetime.strptime(day[0], "%Y%m%d").replace(tzinfo=UTC)
    return None


def is_commit(version: Version) -> bool:
    return bool(version.local and _COMMIT.fullmatch(version.local) and not _day(version))


def _preference(member: tuple[Version, Sighting]) -> tuple[bool, bool, bool, bool, int, list[int], str]:
    """Of a release's files: a Linux wheel for this processor, built for the newest CUDA or ROCm (+cu130 over +cu92)."""
    version, sighting = member
    name, build = sighting.wheel.filename if sighting.wheel else "", version.local or ""
    cuda, numbers = re.match(r"cu(\d+)", build), [int(number) for number in re.findall(r"\d+", build)]
    linux = "linux" in name or name.endswith("-any.whl")
    return (
        bool(name),
        not sighting.yanked,
        linux,
        platform.machine() in name,
        int(cuda[1]) if cuda else 0,
        numbers,
        name,
    )


def _tag(wheel: Wheel, python: str | None) -> str:
    tag = "-".join(wheel.filename.removesuffix(".whl").split("-")[-3:])
    return "".join(f"{tag};{python or ''}".split())


def _release(full: Version) -> Version:
    return full if _is_snapshot(full) else Version(full.public)


def _is_snapshot(version: Version) -> bool:
    return bool(version.local and (_day(version) or is_commit(version)))


def _day(version: Version) -> str:
    found = _DAY.search(version.local) if version.local else None
    return found[1] if found else ""

"""From `name==version`, or a file's path, to what is inside that release."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from packaging.version import Version

from kernelgate.service.config.watchlist import Loaded, Source
from kernelgate.service.core.errors import BadInput, Unfinished, suggest
from kernelgate.service.upstream import cuda_sources, pip_config, specs, urls
from kernelgate.service.upstream.contents.cache import Entry
from kernelgate.service.upstream.contents.release import Contents, ContentsError, Wheel, look
from kernelgate.service.upstream.sources import places, versions
from kernelgate.service.upstream.sources.api import Reply, SourceError, Visit
from kernelgate.service.upstream.sources.kinds import folder, index
from kernelgate.service.upstream.sources.places import NO_SUCH_PACKAGE, Place
from kernelgate.service.upstream.sources.web import Web


def cache(home: Path) -> Path:
    return home / "cache" / "contents"


@dataclasses.dataclass
class Locator:
    loaded: Loaded
    home: Path
    find_links: Sequence[Path] = ()
    offline: bool = False
    python: str | None = None  # the stack's, if it isn't the watchlist's

    def __post_init__(self) -> None:
        pip_config.use_stack(self.loaded, self.python)
        self.loaded = cuda_sources.followed(self.loaded, self.home)

    def contents(self, release: str) -> Contents:
        try:
            return look(self.wheel(release.strip()), cache(self.home), offline=self.offline)
        except ContentsError as error:
            if release.strip().endswith(".whl"):
                raise BadInput(str(error)) from None
            raise

    def releases(self, package: str, ends: Sequence[Version]) -> list[versions.Release]:
        """What is listed, oldest first. No more places are asked once these versions have been seen."""
        listed: list[versions.Sighting] = []
        failures = []
        for group in self._groups(package, nightly=any(end.is_devrelease or end.local for end in ends)):
            more, failed = self._list_all(package, group)
            listed += more
            failures += [] if self.offline else failed
            if all(_choose(listed, end) for end in ends):
                break
        else:
            missing = next(end for end in ends if not _choose(listed, end))
            if failures:
                raise Unfinished(f"{package}=={missing} can't be found: {'; '.join(failures)}")
            raise _no_wheel(package, str(missing), {release.version for release in versions.group(listed)})
        found = [release for release in versions.group(listed) if release.wheel]
        return sorted(found, key=_order)

    def listed(self, package: str) -> list[versions.Release]:
        """The releases with a wheel, oldest first, in the first place that has any."""
        for group in self._groups(package, nightly=False):
            listed, failures = self._list_all(package, group)
            if found := [release for release in versions.group(listed) if release.wheel]:
                return sorted(found, key=_order)
            if failures:
                raise Unfinished(f"the newest release of {package} can't be found: {'; '.join(failures)}")
        return []

    def wheel(self, release: str) -> Wheel:
        if release.endswith(".whl"):
            if not (path := Path(release).expanduser()).is_file():
                raise BadInput(f"there is no file {release}")
            return Wheel(path.name, str(path.absolute()))
        spec = specs.exact(release)
        package, version, seen, failures = spec.package, spec.version, set(), []
        assert version is not None
        for group in self._groups(package, nightly=version.is_devrelease or bool(version.local)):
            for place in group:
                note = self._note(package, place, version)
                noted = Wheel(**json.loads(stored)) if note and (stored := note.read()) else None
                if noted and _is_final(noted, package, version):
                    return index.with_credentials(noted, place)
                try:
                    listed = self._list(package, place)
                except SourceError as error:
                    if noted:
                        return index.with_credentials(noted, place)
                    failures.append(error)
                    continue
                seen |= {release.version for release in versions.group(listed) if release.wheel}
                if wheel := _choose(listed, version):
                    if note:
                        note.write(json.dumps(dataclasses.asdict(wheel)).encode())
                    return index.with_credentials(wheel, place)
        if any(failure.status not in NO_SUCH_PACKAGE for failure in failures):
            raise Unfinished(f"{release} can't be found: {'; '.join(map(str, failures))}")
        raise _no_wheel(package, str(version), seen)

    def _groups(self, package: str, *, nightly: bool) -> Iterator[Sequence[Source | Place]]:
        """Folders, the watchlist's indexes of this package, the user's indexes together, then pip's `find-links`."""
        watchlist, default = self.loaded.watchlist, Source(kind="index", package=package)
        for path in self.find_links:
            yield [Source(kind="folder", package=package, path=str(path.absolute()))]
        yield from ([source] for source in watchlist.sources_of(package, "folder"))
        yield from map(places.indexes, watchlist.indexes_of(package, nightly=nightly))
        yield places.indexes(default)
        yield places.links(default)

    def _list_all(self, package: str, group: Sequence[Source | Place]) -> tuple[list[versions.Sighting], list[str]]:
        """What these places list, and why any couldn't be asked."""
        listed, failures = [], []
        for place in group:
            try:
                listed += self._list(package, place)
            except SourceError as error:
                failures += [] if error.status in NO_SUCH_PACKAGE else [str(error)]
        return listed, failures

    def _list(self, package: str, place: Source | Place) -> list[versions.Sighting]:
        if isinstance(place, Source):
            return list(folder.sightings(place, self.loaded.path.parent))
        if self.offline and not place.is_local:
            raise SourceError("it isn't cached, and --offline is set")
        return listed_by_index(package, place)

    def _note(self, package: str, place: Source | Place, version: Version) -> Entry | None:
        """Where an index's answer is kept. A published file doesn't change, so a repeat needs no network."""
        if isinstance(place, Source) or place.is_local:
            return None
        return Entry(cache(self.home), "releases", urls.public(place.url), package, str(version))


def listed_by_index(package: str, place: Place) -> list[versions.Sighting]:
    """The files that an index has now, outside any poll."""

    async def fetch() -> Reply:
        async with contextlib.aclosing(Web()) as web:
            return await places.page(Visit(web, Path()), place, package)

    return index.sightings(package, asyncio.run(fetch()))


def _is_final(wheel: Wheel, package: str, wanted: Version) -> bool:
    """Otherwise it is one of that version's builds, and a newer one may have come."""
    return Version(index.version_of(wheel.filename, package) or "0") == wanted


def _no_wheel(package: str, version: str, seen: set[str]) -> BadInput:
    hint = suggest(version, seen) if seen else "no such package was found"
    return BadInput(f"there is no wheel of {package}=={version}; {hint}")


def _choose(sightings: Iterable[versions.Sighting], wanted: Version) -> Wheel | None:
    """`2.12.0` takes the newest build of it, and `2.12.0+cpu` that one."""
    matching = []
    for sighting in sightings:
        with contextlib.suppress(ValueError):
            version = Version(sighting.version)
            if wanted in (version, Version(version.public)):
                matching.append(sighting)
    releases = [release for release in versions.group(matching) if release.wheel]
    return max(releases, key=lambda release: (not release.yanked, _order(release))).wheel if releases else None


def _order(release: versions.Release) -> tuple[Version, bool, str, datetime]:
    return versions.order(release.version, release.published or datetime.min.replace(tzinfo=UTC))

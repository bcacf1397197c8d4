"""A package's files on simple indexes, in JSON (PEP 691) or HTML (PEP 503). As for pip, several are read as one."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import unquote

from kernelgate.flags.packages import normalise
from kernelgate.service.upstream import credentials, urls
from kernelgate.service.upstream.contents.release import Wheel
from kernelgate.service.upstream.sources import places, release_age, text, versions
from kernelgate.service.upstream.sources.api import Kind, Reply, Source, SourceError, Unchanged, Visit
from kernelgate.service.upstream.sources.places import NO_SUCH_PACKAGE, Place

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage


@dataclasses.dataclass
class _Found:
    files: dict[str, versions.Sighting] = dataclasses.field(default_factory=dict)
    absences: list[str] = dataclasses.field(default_factory=list)  # what each place that lacks the package said
    failures: list[str] = dataclasses.field(default_factory=list)
    places: list[str] = dataclasses.field(default_factory=list)  # the keys of those that have it
    whole: bool = True


async def fetch(visit: Visit, source: Source) -> versions.Listing:
    package, indexes, found, state = normalise(source.package or ""), places.indexes(source), _Found(), visit.state
    keys, had = sorted(place.key for place in indexes), state.get("listed_by", ())
    await _gather(visit, indexes, package, found, conditional=state.get("page") == keys)
    relisted = state.get("indexes", keys) != keys
    state["page"] = state["indexes"] = keys
    if not found.files and not found.failures and not set(had) & set(keys):
        await _gather(visit, places.links(source), package, found, conditional=False)
        relisted = relisted or not had
        visit.read_again()
    if not found.files:
        said = found.failures or found.absences or [f"pip's no-index is set, and it has no find-links for {package}"]
        raise SourceError("; ".join(said))
    releases = versions.group(seen := list(found.files.values()))
    if package.startswith("nvidia-") and all(release.version.startswith("0.0.") for release in releases):
        raise SourceError(f"{package} is a placeholder, with only 0.0.x; the real wheels have another name")
    if found.failures:
        visit.warnings += found.failures
        visit.read_again()
    # A place that hadn't listed the package before may bring a long history with it.
    relisted = relisted or bool(had and set(found.places) - set(had))
    state["listed_by"] = sorted({*found.places, *(had if found.failures else ())})
    known = state.get("wheels", {})
    state["wheels"] = (known if found.failures else {}) | release_age.wheels_added(known, seen, datetime.now(UTC))
    return versions.Listing(releases, complete=found.whole and not found.failures, relisted=relisted)


async def _gather(visit: Visit, where: Sequence[Place], package: str, found: _Found, *, conditional: bool) -> None:
    """Adds what each place lists. Raises Unchanged if all are as they were."""
    had, before = visit.state.get("listed_by", ()), visit.state.get("pages", {}) if conditional else {}
    pages = visit.state["pages"] = {place.key: before.get(place.key, {}) for place in where}

    async def ask(place: Place) -> Reply | SourceError | None:
        try:
            return await places.page(dataclasses.replace(visit, state=pages[place.key]), place, package)
        except Unchanged:
            return None
        except SourceError as error:
            pages[place.key] = {}
            return error

    def lacks(place: Place, error: SourceError) -> bool:
        """A 403 from one that has had the package is a refusal."""
        return error.status == 404 or (error.status in NO_SUCH_PACKAGE and place.key not in had)

    answers = dict(zip(where, await asyncio.gather(*map(ask, where)), strict=True))
    unchanged = [place for place, answer in answers.items() if answer is None]
    absent = [
        p for p, answer in answers.items() if isinstance(answer, SourceError) and lacks(p, answer) and p.key not in had
    ]
    if unchanged and len(unchanged) + len(absent) == len(answers):
        raise Unchanged
    for place in unchanged:  # only their releases are stored, and not which of them each had
        pages[place.key] = {}
        answers[place] = await ask(place)
    await visit.web.quiet()
    for place, answer in answers.items():
        if isinstance(answer, SourceError):
            (found.absences if lacks(place, answer) else found.failures).append(str(answer))
        elif answer is not None:
            _take(found, place, package, answer, had=place.key in had)


def _take(found: _Found, place: Place, package: str, reply: Reply, *, had: bool) -> None:
    try:
        listed = [each for each in sightings(package, reply) if versions.release_of(each.version)]
    except SourceError as error:
        found.failures.append(str(error))
        return
    if not listed:  # from one that has had the package, it may be a proxy's page
        seen = text.some(reply.parsed(lambda reply: _instead(package, reply)))
        (found.failures if had else found.absences).append(f"{reply.url} lists no release of {package}; it has {seen}")
        return
    found.places.append(place.key)
    found.whole &= "json" in reply.content_type or text.is_whole(reply.text())
    for each in listed:
        name = each.wheel.filename if each.wheel else f"{each.version} {each.url}"
        if name not in found.files or found.files[name].yanked:
            found.files[name] = each


def _instead(package: str, reply: Reply) -> list[str]:
    """What a page has, for the message that it has no release."""
    from kernelgate.service.upstream.sources import index_page

    if "json" in reply.content_type:
        return [file.filename for file in index_page.files(package, reply)]
    return text.paragraphs(reply.text())


def sightings(package: str, reply: Reply) -> list[versions.Sighting]:
    from kernelgate.service.upstream.sources import index_page  # slow to import, and most polls end in 304

    local = urls.path_of(reply.url) is not None
    return reply.parsed(lambda reply: list(_sightings(package, index_page.files(package, reply), local)))


def _sightings(package: str, files: "list[DistributionPackage]", local: bool) -> Iterator[versions.Sighting]:
    """Only a page that is on this machine may name its files."""
    for file in files:
        name = unquote(file.filename).rpartition("/")[2]
        if version := version_of(name, package):
            time = file.upload_time and file.upload_time.replace(tzinfo=file.upload_time.tzinfo or UTC)
            url = urls.link(file.url)
            url = url and urls.public(url)  # a file's query is a signature, if anything
            location = url or (local and urls.path_of(file.url))
            is_wheel = location and name.endswith(".whl")
            wheel = Wheel(name, str(location), file.digests.get("sha256"), file.size) if is_wheel else None
            yield versions.Sighting(version, url, time, file.is_yanked, wheel, python=file.requires_python)


def version_of(filename: str, package: str) -> str | None:
    """The version in a wheel's or an sdist's name, if it is this package's."""
    from pypi_simple import UnparsableFilenameError, parse_filename

    if filename.startswith(f"{package}-"):  # some wheels leave the hyphens in their project's name
        filename = package.replace("-", "_") + filename.removeprefix(package)
    try:
        project, version, _ = parse_filename(filename, package)
    except UnparsableFilenameError:
        return None
    return version if normalise(project) == package else None


def with_credentials(wheel: Wheel, source: Source | Place) -> Wheel:
    """Links are stored bare. A wheel on an index's own host is fetched with that index's password."""
    return dataclasses.replace(wheel, location=credentials.added(wheel.location, source.url))


KIND = Kind(fetch, needs=("package",), may_have=("url", "since", "try", "min_age", "follow_cuda"), rank=0)

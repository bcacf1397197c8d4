"""What a user may ask for: `triton==3.7.1`, `triton>=3.7`, `triton`, or a wheel file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.flags.packages import normalise
from kernelgate.service.errors import BadInput


class Spec(NamedTuple):
    package: str
    text: str  # for the installer
    version: Version | None  # if only one will do
    file: Path | None = None

    @property
    def label(self) -> str:
        return self.file.name if self.file else self.text

    @property
    def mark(self) -> str:
        """Tells one wheel file from another of the same name."""
        return stamp(self.file) if self.file else ""

    @property
    def is_nightly(self) -> bool:
        return self.version is not None and (self.version.is_devrelease or bool(self.version.local))


def pin(package: str, version: str) -> Spec:
    return Spec(package, f"{package}=={version}", Version(version))


def stamp(file: Path) -> str:
    status = file.stat()
    return hashlib.sha256(repr((str(file), status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:8]


def parse(given: str) -> Spec:
    text = given.strip()
    if text.endswith(".whl") and "://" not in text:
        if not (file := Path(text).expanduser().absolute()).is_file():
            raise BadInput(f"there is no file {text}")
        try:
            name, version, _, _ = parse_wheel_filename(file.name)
        except InvalidWheelFilename as error:
            raise BadInput(f"{file.name} isn't named as a wheel must be: {error}") from None
        return Spec(name, f"{name} @ {file.as_uri()}", version, file)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or requirement.marker:
        shown = "a URL" if "://" in text else repr(given)  # it may hold a password
        raise BadInput(f"{shown} isn't a release; write it as triton==3.7.1, or give a wheel's path")
    requirement.name = normalise(requirement.name)
    exact = [part.version for part in requirement.specifier if part.operator == "==" and "*" not in part.version]
    return Spec(requirement.name, str(requirement), Version(exact[0]) if exact else None)


def parse_all(given: Sequence[str]) -> list[Spec]:
    """For one candidate."""
    first, *others = columns(given)
    if others:
        twice = next(spec for spec in others[0] if spec not in first)
        raise BadInput(f"{twice.package} is named twice, and a stack can have only one release of it")
    return first


def columns(given: Sequence[str]) -> list[list[Spec]]:
    """A candidate for each release of a package that is named more than once: the first of each, the second, ..."""
    by_package: dict[str, list[Spec]] = {}
    for spec in dict.fromkeys(map(parse, given)):
        by_package.setdefault(spec.package, []).append(spec)
    count = max(map(len, by_package.values()), default=1)
    return [[specs[min(index, len(specs) - 1)] for specs in by_package.values()] for index in range(count)]

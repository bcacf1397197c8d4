"""What a wheel requires, from its `Requires-Dist` lines."""

from collections.abc import Collection, Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement


def parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    """A malformed line is passed over."""
    for line in lines:
        try:
            yield Requirement(line)
        except InvalidRequirement:
            continue


def applies(requirement: Requirement, extras: Collection[str]) -> bool:
    """Whether an install on this machine, with these extras, needs it."""
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))


def pin(requirement: Requirement) -> str | None:
    """As `name==version`, if it asks for one release or one series."""
    pins = [part.version for part in requirement.specifier if part.operator in ("==", "~=")]
    return f"{requirement.name}=={pins[0].removesuffix('.*')}" if pins else None

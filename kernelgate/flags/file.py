"""The flags file: its format, and reading it."""

import json
from pathlib import Path
from typing import Any, TypedDict

FORMAT = 1

FlagValue = bool | dict[str, str]


class Basis(TypedDict, total=False):
    """What a flag's evidence depends on besides the stack. A lookup compares it with what is installed now."""

    packages: dict[str, str | None]
    files: list[str]
    digest: str
    fallbacks: dict[str, list[str]]


class StackFlags(TypedDict):
    description: dict[str, str]
    flags: dict[str, FlagValue]
    basis: dict[str, Basis]


def dumps(stacks: dict[str, StackFlags]) -> bytes:
    return (json.dumps({"format": FORMAT, "stacks": stacks}, indent=1, sort_keys=True) + "\n").encode()


def read(path: Path) -> dict[str, StackFlags]:
    """The stacks in a flags file. Raises OSError, or ValueError with what is wrong in it."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise ValueError("it isn't a flags file")
    if document["format"] != FORMAT:
        raise ValueError(f"it has format {document['format']}, and this kernelgate reads format {FORMAT}")
    stacks: dict[str, StackFlags] = document.get("stacks")  # type: ignore[assignment]
    if not _mapping_of(stacks, _is_stack):
        raise ValueError("it is damaged (an entry has the wrong form)")
    return stacks


def _is_stack(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and _mapping_of(entry.setdefault("description", {}), _is_text)
        and _mapping_of(entry.get("flags"), lambda value: isinstance(value, bool) or _mapping_of(value, _is_text))
        and _mapping_of(entry.get("basis"), _is_basis)
    )


def _is_basis(basis: Any) -> bool:
    return (
        isinstance(basis, dict)
        and _mapping_of(basis.get("packages", {}), lambda version: version is None or _is_text(version))
        and _is_texts(basis.get("files", []))
        and _mapping_of(basis.get("fallbacks", {}), _is_texts)
    )


def _mapping_of(value: Any, test: Any) -> bool:
    return isinstance(value, dict) and all(map(test, value.values()))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))

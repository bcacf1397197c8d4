"""The files in which programs leave their recorded calls, one for each process."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kernelgate.flags import call_text

FORMAT = 1
MOST_CALLS = 2**53
_MOST_BYTES = 32 << 20


class Entry(NamedTuple):
    op: str
    device: str  # cuda or cpu; empty for a call with no tensor
    bucket: str
    call: str  # as call_text writes it; empty for the rest of the bucket's calls, or with a problem
    problem: str  # why these calls can't be made again
    calls: int


class OtherFormat(ValueError):
    pass


def folder(home: Path) -> Path:
    return home / "recorded"


def write(path: Path, entries: Iterable[Entry]) -> None:
    """A reader sees the old file or the new. It isn't synced: a power cut isn't worth making the program wait."""
    draft = path.with_suffix(".tmp")
    try:
        draft.write_text(json.dumps({"format": FORMAT, "calls": [entry._asdict() for entry in entries]}))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> list[Entry]:
    """Raises OSError, or ValueError with what is wrong."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:  # it might be a pipe
        content = stream.read(_MOST_BYTES) or b""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("it isn't JSON") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise ValueError("it has no format number")
    if document["format"] != FORMAT:
        raise OtherFormat(f"it has format {document['format']}, and this kernelgate reads format {FORMAT}")
    if not isinstance(document.get("calls"), list):
        raise ValueError("it has no list of calls")
    return [_entry(item) for item in document["calls"]]


def is_short_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= call_text.LONGEST and value.isprintable()


def _entry(item: Any) -> Entry:
    if not isinstance(item, dict) or not item.keys() >= set(Entry._fields):
        raise ValueError("an entry lacks a field")
    entry = Entry(*(item[name] for name in Entry._fields))
    if not all(map(is_short_text, entry[:-1])) or type(entry.calls) is not int or not 0 < entry.calls <= MOST_CALLS:
        raise ValueError("an entry has the wrong form")
    if entry.call:
        call_text.read(entry.call)
    return entry

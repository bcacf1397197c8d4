"""The place and text of a finding's line, and the comment that waives it."""

import re
from functools import cached_property
from pathlib import Path

from kernelgate.service.core import markup
from kernelgate.service.scan import files, notebooks, reading

_WAIVER = re.compile(r"(?:#|//|/\*)\s*kernelgate:\s*ignore\b(?![\"'])")
_KEYWORD = re.compile(r"\((\w+)=\)$")
_LONGEST_TEXT = 200
_LONGEST_CALL = 40  # lines


class Lines:
    """A file's lines, by the numbers that its uses have. It is read again only if one is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def place(self, number: int) -> int:
        return self._lines[number - 1][0] if number <= len(self._lines) else number

    def text(self, number: int) -> str:
        return markup.shortened(self._line(number).encode(errors="replace").decode(), _LONGEST_TEXT)

    def is_waived(self, number: int, subject: str) -> bool:
        """By a comment at its end, alone on the line above, or beside the keyword argument that it is about."""
        lines = [self._line(number)]
        if (keyword := _KEYWORD.search(subject)) and lines[0].count("(") > lines[0].count(")"):
            call = map(self._line, range(number, number + _LONGEST_CALL))
            lines.append(next((line for line in call if re.search(rf"\b{keyword[1]} *=", line)), ""))
        return any(map(_WAIVER.search, lines)) or bool(_WAIVER.match(self._line(number - 1)))

    def _line(self, number: int) -> str:
        return self._lines[number - 1][1].strip() if 0 < number <= len(self._lines) else ""

    @cached_property
    def _lines(self) -> list[tuple[int, str]]:
        try:
            text = reading.text_of(self._path)
            if self._path.suffix.lower() != files.NOTEBOOK:
                return list(enumerate(text.split("\n"), 1))
            return [line for cell in notebooks.cells(text) for line in zip(cell.places, cell.lines, strict=True)]
        except (OSError, ValueError, SyntaxError):  # it has changed since it was scanned
            return []

"""Tables that a narrow screen shows as a list, with each cell under its column's heading."""

import functools
import re
from collections.abc import Sequence

from markupsafe import Markup

_ROW, _CELL = re.compile(r"(?=<tr\b)"), re.compile(r"<t[dh]\b")


@functools.lru_cache
def label(heading: str) -> Markup:
    """The attribute from which the style sheet takes a cell's heading."""
    return Markup(' data-label="{}"').format(heading)


def labelled(rows: Markup, heads: Sequence[str]) -> Markup:
    """The rows, with a label on each `td`. Their text is already escaped, so whatever looks like a tag is one."""
    labels = [str(label(head.lstrip("#"))) for head in heads]

    def of_row(row: str) -> str:
        left = iter(labels)
        return _CELL.sub(lambda tag: tag[0] + next(left, "") * (tag[0] == "<td"), row)

    return Markup("".join(map(of_row, _ROW.split(str(rows)))))

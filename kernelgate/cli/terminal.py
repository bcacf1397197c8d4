"""Writing to the terminal. Results go to stdout; progress and warnings go to stderr."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kernelgate.service.core.report import Progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STYLES = {
    **dict.fromkeys(("supported", "right", "on", "ok", "yes", "gained", "fixed", "faster"), "green"),
    **dict.fromkeys(("emulated", "declared", "compiles", "taken back", "yanked", "withdrawn", "stale"), "yellow"),
    **dict.fromkeys(("wrong", "crashed", "timeout", "failing", "broken", "lost", "slower"), "red"),
    **dict.fromkeys(("absent", "unsupported", "unknown", "off"), "dim"),
}


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, highlight=False, width=None if stream.isatty() else 200)


def text(value: object, style: str = "") -> Text:
    """Text from an upstream or a child process is never read as markup, or as a terminal's control codes."""
    plain = _CONTROLS.sub("?", str(value))
    return Text(plain, style=style or _STYLES.get(plain, ""))


def minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")


def line(message: str, style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text(message, style), soft_wrap=True)


def table(title: str, rows: Iterable[Sequence[object]], header: Sequence[str] = (), right: Sequence[int] = ()) -> None:
    """Nothing is shown if there are no rows."""
    cells = [[text(value) for value in row] for row in rows]
    if not cells:
        return
    grid = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    for index in range(len(cells[0])):
        grid.add_column(header[index] if header else "", justify="right" if index in right else "left", overflow="fold")
    for row in cells:
        grid.add_row(*row)
    if title:
        line(title, "bold")
    out = console()
    with out.capture() as captured:
        out.print(Padding(grid, (0, 0, 0, 2 if title else 0), expand=False))
    print("\n".join(row.rstrip() for row in captured.get().splitlines()))


def dump(value: object) -> None:
    print(json.dumps(value, indent=2))


class Bars(Progress):
    """A bar for the stage in hand. Where stderr is a log, a line for each stage, with when it began."""

    def __init__(self) -> None:
        self._console, self._start = console(stderr=True), time.monotonic()
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
        # Redrawn seldom, since a child may be timing the CPU.
        self._bars = progress.Progress(
            "{task.description}", *columns, console=self._console, transient=True, refresh_per_second=2
        )

    def begin(self, stage: str, steps: int) -> None:
        if not self._console.is_terminal:
            self.say(f"{stage} ({steps}), at {time.monotonic() - self._start:.0f} s")
            return
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        self._bars.add_task(stage, total=steps)
        self._bars.start()

    def advance(self) -> None:
        for task in self._bars.task_ids:
            self._bars.advance(task)

    def say(self, message: str) -> None:
        self._console.print(text(message, "dim"), soft_wrap=True)

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

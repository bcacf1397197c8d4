"""The options that commands share, and the host that most of them open."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgate.cli import terminal
from kernelgate.flags import paths
from kernelgate.service.core.errors import BadInput, Unfinished

if TYPE_CHECKING:
    from kernelgate.service.execution.host import Host
    from kernelgate.service.run import Run
    from kernelgate.service.upstream.locate import Locator

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Python = Annotated[str | None, typer.Option("--python", metavar="PATH", help="The interpreter whose stack is meant.")]
Watchlist = Annotated[Path | None, typer.Option("--watchlist", metavar="FILE", help="The watchlist to read.")]
Ops = Annotated[list[str] | None, typer.Option("--op", metavar="NAME", help="Only this op. May be repeated.")]
Offline = Annotated[bool, typer.Option("--offline", help="Use no network.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 3 if a source can't be read.")]
With = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="SPEC", help="Lay this release over the stack, as a candidate. May be repeated."),
]
Archs = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="sm_100a", help="Only compile, for this architecture. May be repeated."),
]


def _folders(given: list[Path] | None) -> list[Path] | None:
    for folder in given or ():
        if not folder.is_dir():
            raise BadInput(f"--find-links: there is no folder {folder}")
    return given


FindLinks = Annotated[
    list[Path] | None,
    typer.Option("--find-links", metavar="DIR", callback=_folders, help="A folder of wheels to look in first."),
]


@contextlib.contextmanager
def open_run(
    watchlist: Path | None,
    python: str | None = None,
    specs: list[str] | None = None,
    find_links: list[Path] | None = None,
    offline: bool = False,
) -> Iterator["Run"]:
    """The command's run, which has its `workspace`."""
    from kernelgate.service.run import Run
    from kernelgate.service.workspace import Options, open_workspace

    options = Options(python, specs or (), find_links or (), offline)
    try:
        with contextlib.closing(terminal.Bars()) as bars, open_workspace(watchlist, options) as workspace:
            yield Run(workspace, bars)
    except KeyboardInterrupt:
        raise Unfinished("interrupted; the next run goes on from the evidence gathered so far") from None


@contextlib.contextmanager
def open_host(
    watchlist: Path | None,
    python: str | None = None,
    specs: list[str] | None = None,
    find_links: list[Path] | None = None,
    offline: bool = False,
) -> Iterator["Host"]:
    """The command's host, which has its `run` and its `workspace`."""
    from kernelgate.service.pipeline.hosts import host_for

    with open_run(watchlist, python, specs, find_links, offline) as run:
        yield host_for(run)


def open_locator(
    watchlist: Path | None, find_links: list[Path] | None, offline: bool, python: str | None = None
) -> "Locator":
    """For a command that reads releases, and needs no store."""
    from kernelgate.service.config.watchlist import find
    from kernelgate.service.upstream.locate import Locator

    return Locator(find(watchlist), paths.home(), find_links or (), offline, python)

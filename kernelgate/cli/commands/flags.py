"""`flags`, and its commands that change a flag by hand, show how it got there, or carry flags to other machines."""

import getpass
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgate.cli import terminal, views
from kernelgate.cli.options import FindLinks, Json, Offline, Ops, Python, Watchlist, With, open_host
from kernelgate.cli.registry import command
from kernelgate.flags import overrides, paths
from kernelgate.service.core.errors import BadInput

if TYPE_CHECKING:
    from kernelgate.service.execution.host import Host
    from kernelgate.service.store.schema import FlipRow

app = command()(typer.Typer(name="flags"))

Flag = Annotated[str, typer.Argument(metavar="FLAG", help="A feature's name, or an op's.")]
Stack = Annotated[str | None, typer.Option("--stack", metavar="ID", help="By default, this interpreter's.")]
Stacks = Annotated[
    list[str] | None, typer.Option("--stack", metavar="ID", help="Only this stack. May be repeated. By default, all.")
]
Bucket = Annotated[str | None, typer.Option("--bucket", metavar="BUCKET", help="One of an op's. By default, all.")]
Why = Annotated[str, typer.Option("--why", metavar="TEXT", help="The reason, for the flag's history.")]
Who = Annotated[str | None, typer.Option("--who", metavar="NAME", help="By default, your user name.")]


@app.callback(invoke_without_command=True)
def flags(
    context: typer.Context,
    op: Ops = None,
    offline: Offline = False,
    python: Python = None,
    with_: With = None,
    find_links: FindLinks = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Show the flags of every known stack; pin, unpin or roll back one; or export or pull them all."""
    if name := context.invoked_subcommand:
        if any(context.params.values()):  # to ignore --python would be to change another stack's flag
            raise BadInput(f"options go after the command: kernelgate flags {name} … --option")
        return
    from kernelgate.service.reports import explain as reading

    with open_host(watchlist, python, with_, find_links, offline) as host:
        stacks = reading.flags(host, op or ())
    (terminal.dump if json else views.flags)(stacks)
    if exported := paths.exported_file():
        terminal.line(f"KERNELGATE_FLAGS is set, so lookups here read {exported} instead.", "yellow", stderr=True)
    elif (pulled := paths.pulled_file(host.workspace.home)).is_file():
        terminal.line(f"Lookups here read {pulled} instead, for the stacks that it has.", "yellow", stderr=True)


@app.command()
def pin(
    flag: Flag,
    value: Annotated[str, typer.Argument(metavar="VALUE", help="on or off; for an op, a variant or baseline.")],
    why: Why,
    bucket: Bucket = None,
    who: Who = None,
    stack: Stack = None,
    python: Python = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Hold a flag at a value, whatever later checks would choose, for as long as the evidence allows that value.

    A pin to baseline or off holds on every stack with this model of GPU or CPU, unless --stack narrows it.
    """
    from kernelgate.service.pipeline import pin_targets, pins

    with open_host(watchlist, python) as host:
        wide = stack is None and overrides.WORDS.get(value.strip().lower()) is False
        done = [
            pins.Action(host.run, one, flag, bucket, _who(who), why, "cli").pin(value, only_this_stack=not wide)
            for one in (pin_targets.find(host, flag) if wide else [_stack(host, stack)])
        ]
        _done(host, done, json)


@app.command()
def unpin(
    flag: Flag,
    why: Why,
    bucket: Bucket = None,
    who: Who = None,
    stack: Stack = None,
    python: Python = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Give a flag back to the evidence. A safety pin is lifted from every stack that it holds on."""
    from kernelgate.service.pipeline import pin_targets, pins

    with open_host(watchlist, python) as host:
        held = pin_targets.holding(host, flag, bucket) if stack is None else []
        done = [
            pins.Action(host.run, one, flag, bucket, _who(who), why, "cli").unpin()
            for one in held or [_stack(host, stack)]
        ]
        _done(host, done, json)


@app.command()
def history(
    flag: Annotated[str | None, typer.Argument(metavar="[FLAG]", help="By default, all.")] = None,
    bucket: Bucket = None,
    stack: Stack = None,
    python: Python = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """List the flips, oldest first, with who made them and why."""
    from kernelgate.service.reports import explain as reading

    with open_host(watchlist, python) as host:
        flips = reading.history(host.workspace, _stack(host, stack), flag, bucket)
    (terminal.dump if json else views.history)(flips)


@app.command()
def rollback(
    flag: Flag,
    why: Why,
    flip: Annotated[
        int | None, typer.Option("--before", metavar="FLIP", help="A flip's id. By default, the last change.")
    ] = None,
    bucket: Bucket = None,
    who: Who = None,
    stack: Stack = None,
    python: Python = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Restore a flag to what it was before a flip, and pin it there."""
    from kernelgate.service.pipeline import pins

    with open_host(watchlist, python) as host:
        flips = pins.Action(host.run, _stack(host, stack), flag, bucket, _who(who), why, "cli").rollback(flip)
        _done(host, [flips], json)


@app.command()
def export(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Replace this file. By default, stdout.")
    ] = None,
    stack: Stacks = None,
    python: Python = None,
    watchlist: Watchlist = None,
    json: Json = False,
) -> None:
    """Write one flags file for every stack, with pins applied, for KERNELGATE_FLAGS to name."""
    from kernelgate.service.reports import explain as reading
    from kernelgate.service.store import delivery
    from kernelgate.service.store.export import document

    with open_host(watchlist, python) as host:
        own = [] if python is None else [one.id for one in reading.own_stacks(host)]
        content = document(host.workspace.db, [*(stack or ()), *own])
    if output is None:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()  # so that a full disk is an error
    else:
        (terminal.dump if json else views.saved)(delivery.save(output, content))


@app.command()
def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="A service's address, or an exported file's.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, the file that lookups here read first."),
    ] = None,
    stack: Stacks = None,
    json: Json = False,
) -> None:
    """Fetch a service's exported flags. It sends KERNELGATE_TOKEN, and replaces nothing unless they are sound."""
    from kernelgate.service.store import delivery

    found = delivery.pull(url, output or delivery.default_path(), stack or ())
    (terminal.dump if json else views.saved)(found)
    if output is None and paths.exported_file() is None:
        views.shadowed(delivery.checked_here(found["stacks"]))


def _stack(host: "Host", given: str | None) -> str:
    from kernelgate.service.reports import explain as reading

    if given is not None:
        return given
    found = reading.own_stacks(host)
    found = [stack for stack in found if "gpu" in stack.description] or found
    if len(found) > 1:
        choices = " or ".join(f"{one.id} ({one.description.get('gpu') or one.description['cpu']})" for one in found)
        raise BadInput(f"there are several stacks here; choose {choices} with --stack")
    return found[0].id


def _who(given: str | None) -> str:
    try:
        return getpass.getuser() if given is None else given
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def _done(host: "Host", done: Sequence[Sequence["FlipRow"]], json: bool) -> None:
    """`done` has the flips of each stack. In JSON, the first stack's entry takes the others' flips too."""
    from kernelgate.service.reports import explain as reading

    if json:
        terminal.dump(reading.changed(host.workspace, [flip for flips in done for flip in flips]))
    else:
        for flips in done:
            views.changed(reading.changed(host.workspace, flips))

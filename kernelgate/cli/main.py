"""The command's entry point."""

import atexit
import errno
import gc
import signal
import sys
import traceback
from typing import Annotated

import typer

import kernelgate
from kernelgate.cli import commands, registry, terminal
from kernelgate.service.config import variables
from kernelgate.service.core.errors import KernelgateError, Unfinished

app = typer.Typer(help=kernelgate.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
registry.add_commands(app, commands)


def _version(asked: bool) -> None:
    if asked:
        print(f"kernelgate {kernelgate.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    for warning in variables.settle():
        terminal.line(f"kernelgate: {warning}", "yellow", stderr=True)


def _file_of(error: OSError) -> str:
    """A write that fails names none."""
    if error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the state folder, the temporary folder or the output"
    return str(error.filename or "a file")


def main() -> None:
    # Imports make many objects and little garbage. Searching them, as they load and at exit, only slows a short run.
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children and scratch files are cleaned up
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="kernelgate")
    except SystemExit as ending:
        # Typer ends with 130 after Ctrl-C, and with 1, which would read as a regression, when its reader has gone.
        if ending.code == 128 + signal.SIGINT:
            terminal.line("kernelgate: interrupted", "red", stderr=True)
        elif not isinstance(ending.__context__, BrokenPipeError):
            raise
        sys.exit(Unfinished.exit_code)
    except KernelgateError as error:
        terminal.line(f"kernelgate: {error}", "red", stderr=True)
        sys.exit(error.exit_code)
    except OSError as error:
        terminal.line(f"kernelgate: {_file_of(error)} can't be used: {error.strerror or error}", "red", stderr=True)
        sys.exit(Unfinished.exit_code)
    except Exception:
        traceback.print_exc()
        sys.exit(Unfinished.exit_code)  # Python's own 1 would read as a regression

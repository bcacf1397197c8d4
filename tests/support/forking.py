"""Imports kernelgate once, and then forks a real command for each request. `faulty.Nursery` is the other end.

This interpreter's stack gets `quick_workers`, and any other the usual ones.
"""

import contextlib
import ctypes
import functools
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import quick_workers
import typer.main

import kernelgate
from kernelgate.cli import main as cli
from kernelgate.flags import paths
from kernelgate.service.core import contests
from kernelgate.service.pipeline import inspection, poll, probing, survey
from kernelgate.service.pipeline.trialling import Trials
from kernelgate.service.store import database
from kernelgate.service.store.flags import FlagStore

PHASES = {
    database.open_engine.__code__: "open",
    database._migrate.__code__: "migrate",
    poll.poll.__code__: "poll",
    inspection.look_inside.__code__: "inspect",
    survey.targets.__code__: "survey",
    probing.ask.__code__: "probe",
    probing.flip.__code__: "flip features",
    Trials.check_correctness.__code__: "check",
    Trials.time_contenders.__code__: "time",
    Trials.rerun.__code__: "rerun",
    Trials.flip.__code__: "flip ops",
    FlagStore.publish.__code__: "publish",
    paths.write_atomically.__code__: "write",
}
PACKAGE = str(Path(kernelgate.__file__).parent)
RACY = {"_Child._next", "_Child._read", "Journal._write"}  # which of their lines run depends on timing


def trace(visit, only=None):
    """Calls `visit` with the phase, file, number and function of each of kernelgate's lines, before it runs."""

    def enter(frame, *_):
        code = frame.f_code
        if (only and code.co_qualname != only) or not code.co_filename.startswith(PACKAGE) or code.co_qualname in RACY:
            return None
        callers = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
        phase = ", ".join(PHASES[caller] for caller in reversed(callers) if caller in PHASES)

        def step(frame, event, _):
            if event == "line":
                visit((phase, code.co_filename, frame.f_lineno, code.co_qualname))
            return step

        return step

    sys.settrace(enter)


def signal_at(moment, number):
    def visit(here):
        if here == moment:
            sys.settrace(None)
            os.kill(os.getpid(), number)

    trace(visit, only=moment[3])


def run(args, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = ["kernelgate", *args], None
    try:
        cli.main()
    except SystemExit as ending:
        return ending.code


def warm_up(**command):
    """In this process, so that what a command imports and compiles is there for all later ones."""
    with contextlib.redirect_stdout(sys.stderr):
        code = run(**command)
    os.chdir("/")
    gc.freeze()
    return code


def start(output, moment=None, number=None, moments=None, powerless=False, **command):
    if pid := os.fork():
        return pid
    code, seen = 1, {}
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
        if powerless:  # with no capabilities, root is held to a file's mode like anyone else
            assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
        if moment:
            signal_at(tuple(moment), number)
        elif moments:
            trace(seen.setdefault)
        code = run(**command)
        if moments:
            Path(moments).write_text(json.dumps(list(seen)))
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def execute(command):
    return subprocess.run(command, stdout=sys.stderr).returncode


def serve():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    class Popen(subprocess.Popen):
        def __new__(cls, command, **options):
            if command[0] == sys.executable and command[1].endswith("boot.py"):
                return quick_workers.Process(ours, int(command[2]), options["env"])
            return super().__new__(cls)

    with subprocess.Popen([sys.executable, quick_workers.__file__], stdin=theirs, stdout=sys.stderr), ours:
        subprocess.Popen = Popen
        # These take a third of a short command's time. An engine that was disposed of keeps its compiled queries.
        typer.main.get_command = functools.cache(typer.main.get_command)
        database._sqlite = functools.cache(database._sqlite)
        contests.PROCESSES = 1  # the other two would run the same lines
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(globals()[name](**arguments)), flush=True)


if __name__ == "__main__":
    serve()

"""Working through the queue, one run at a time, each in a process of its own."""

import contextlib
import os
import pickle
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kernelgate.service import processes, scratch
from kernelgate.service.config.watchlist import Loaded
from kernelgate.service.store import run_queue, runs
from kernelgate.service.store.schema import now
from kernelgate.service.workspace import Options, Workspace

GRACE_SECONDS = 8  # to clean up after being told to stop; Docker allows the whole service 10


class Orders(NamedTuple):
    """What a run's process is sent. By a pipe, since the watchlist may hold passwords, and its file may be broken."""

    run_id: int
    home: Path
    loaded: Loaded
    options: Options
    scratch: Path


def run_next(workspace: Workspace, must_stop: Callable[[], bool]) -> bool:
    """Carries out the oldest queued run, and says whether there was one."""
    db = workspace.db
    run_id = run_queue.first(db)
    if run_id is None:
        return False
    with runs.alive(db, workspace.home, run_id) as alive:
        claimed = runs.move(db, run_id, runs.QUEUED, status=runs.RUNNING, started=now())
        db.commit()
        if not claimed:
            return True
        # The process records how its run ended. These count only if it couldn't.
        try:
            code = _supervise(workspace, run_id, lambda: must_stop() or not alive.is_locked)
        except OSError as error:
            runs.end(db, run_id, runs.FAILED, error=f"its process can't be started: {error}")
        else:
            how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
            runs.end(db, run_id, runs.FAILED if code > 0 else runs.INTERRUPTED, error=f"its process {how}")
    return True


def _supervise(workspace: Workspace, run_id: int, must_stop: Callable[[], bool]) -> int:
    command = processes.main_of("kernelgate.service.scheduler.run_process")
    with (
        scratch.folder() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as process,
    ):
        assert process.stdin
        try:
            orders = pickle.dumps(Orders(run_id, workspace.home, workspace.loaded, workspace.options, folder))
            with contextlib.suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as stream:
                stream.write(orders)
            while process.poll() is None and not must_stop() and not runs.is_cancelled(workspace.engine, run_id):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with any installer that it left behind
        return process.wait()

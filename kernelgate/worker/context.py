"""What a task knows of the job around it."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator

from kernelgate.flags.packages import Installed
from kernelgate.protocol import Event
from kernelgate.status import Unanswerable
from kernelgate.trials.telemetry import Monitor

_LOOK_SECONDS = 30.0  # each look waits for our own load to fade from NVML's average, so not every task takes one


class Context:
    def __init__(self, gpu: str | None, helpers: list[str], send: Callable[[Event], None], base: str = "") -> None:
        self.base_python = base or sys.executable
        self.gpu, self._helpers, self._send = gpu, helpers, send
        self.device = "cuda:0" if gpu else "cpu"  # the job's GPU is the first that is visible
        self.at_fault: BaseException | None = None
        self.is_spent = False  # a task has left the process unfit for another
        self.installed = Installed()  # before any helper is on the path
        self._others_load, self._next_look = 0, 0.0

    def use_helpers(self) -> None:
        """For probes only. A variant must run on what the user's own environment has."""
        sys.path += [folder for folder in self._helpers if folder not in sys.path]

    @contextlib.contextmanager
    def blame(self, note: str = "") -> Iterator[None]:
        """Around the code under test. A failure anywhere else gives `unknown`, and counts against nobody.

        `note` follows the reason, if the process dies or hangs here.
        """
        self._send({"event": "blame", "on": True, "note": note})
        try:
            yield
        except BaseException as error:
            self.at_fault = error
            raise
        finally:
            self._send({"event": "blame", "on": False})

    @functools.cached_property
    def monitor(self) -> Monitor | None:
        return Monitor(self.gpu) if self.gpu else None

    def require_idle_gpu(self) -> None:
        if self.monitor and time.monotonic() >= self._next_look:
            self._others_load = self.monitor.others_load()
            self._next_look = time.monotonic() + _LOOK_SECONDS
        if self._others_load:
            raise Unanswerable(f"the GPU is busy with other work ({self._others_load}% of the time)")

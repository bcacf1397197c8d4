"""The service's end of its connection to a cluster. The other end is `ray_driver`, in its own process."""

import contextlib
import importlib.util
import itertools
import os
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from kernelgate.service import processes
from kernelgate.service.config import variables
from kernelgate.service.core.errors import UNREACHABLE, BadInput, KernelgateError
from kernelgate.service.fleet.turns import Turns

_KNOCK_SECONDS, _CONNECT_SECONDS, _END_SECONDS = 5, 45, 5
_SLACK_SECONDS = 180  # beyond a call's own limit, which the driver keeps as long as Ray answers it


class Lost(KernelgateError):
    """No node is left for a job. It isn't Unfinished, which would be held against the candidate being tried."""


def connect(address: str) -> "Cluster":
    """To a cluster that is running there. None is ever started."""
    if importlib.util.find_spec("ray") is None:
        raise BadInput("the watchlist's executor is ray, and Ray isn't installed; install kernelgate's ray extra")
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise Lost(f"the Ray cluster at {address}{UNREACHABLE}{getattr(error, 'strerror', None) or error}") from None
    link = Cluster(address)
    try:
        link.join()
    except BaseException:
        link.close()
        raise
    return link


class Cluster:
    def __init__(self, address: str) -> None:
        self.address, self.turns = address, Turns()
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the link)
        with theirs:
            self._process = subprocess.Popen(
                processes.main_of("kernelgate.service.fleet.ray_driver", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                cwd="/",  # Ray puts its driver's folder on every worker's search path
                env=variables.for_tools(),
                start_new_session=True,  # Ctrl-C is for the command, which then closes the socket
            )
        self._driver = Connection(os.dup(self._socket.fileno()))
        self._numbers, self._closed = itertools.count(), threading.Event()
        self._calls: dict[int, Future[tuple[Any, str | None]]] = {}
        self._ending: str | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def join(self) -> None:
        _, error = self._answer("connect", {"address": self.address}, _CONNECT_SECONDS)
        if error:
            hint = "this machine must be one of its nodes, with the same Ray and Python"
            raise Lost(f"the Ray cluster at {self.address} can't be joined ({hint}): {error}")

    def call(self, method: str, **arguments: Any) -> Any:
        """One of the driver's methods. Raises Lost if the cluster is, and KeyboardInterrupt once this is closed."""
        result, error = self._answer(method, arguments, arguments.get("seconds", 0) + _SLACK_SECONDS)
        if error:
            raise Lost(f"the Ray cluster at {self.address} failed: {error}")
        return result

    def pause(self, seconds: float) -> None:
        with self.turns.aside():
            self._closed.wait(seconds)

    def close(self) -> None:
        """Ends every agent and reservation."""
        if self._closed.is_set():
            return
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_END_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._reader.join()
            for each in (self._socket, self._driver, self._errors):
                each.close()

    def _answer(self, method: str, arguments: dict[str, Any], seconds: float) -> tuple[Any, str | None]:
        answer = self._calls[number := next(self._numbers)] = Future()
        try:
            with contextlib.suppress(OSError):  # the reader will say how the driver ended
                self._driver.send((number, method, arguments))
            with self.turns.aside():
                found = (None, self._ending) if self._ending else answer.result(seconds)
        except TimeoutError:
            found = None, f"no answer within {seconds:g} s"
        except KeyboardInterrupt:
            self.close()  # or the cleaning up would queue behind the task in hand
            raise
        finally:
            del self._calls[number]
        if self._closed.is_set():
            raise KeyboardInterrupt
        return found

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, result, error = self._driver.recv()
                if answer := self._calls.get(number):
                    answer.set_result((result, error))
        size = os.fstat(self._errors.fileno()).st_size
        last = os.pread(self._errors.fileno(), 500, max(0, size - 500)).decode(errors="replace")
        self._ending = f"the connection to it ended. {' '.join(last.split())}".strip()
        for answer in list(self._calls.values()):
            if not answer.done():
                answer.set_result((None, self._ending))

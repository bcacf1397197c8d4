"""Locks among all the processes that share a store: files beside SQLite, and advisory locks in PostgreSQL.

However a process ends, its locks are let go. An advisory lock can also be lost while its holder lives.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from kernelgate.service.core.errors import KernelgateError
from kernelgate.service.store import privacy

Waiting = Callable[[str], contextlib.AbstractContextManager[None]]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_stopped = threading.Lock()


class Lost(BaseException):
    """The connection broke under a lock. Like Ctrl-C, it interrupts the work, and isn't the work's failure."""


class Taken(KernelgateError):
    """Someone else has the lock."""


class Lock(Protocol):
    @property
    def is_locked(self) -> bool:
        """Once false, it stays so."""

    def release(self) -> None: ...


def is_shared(engine: Engine) -> bool:
    """Whether other machines, each with a state folder of its own, may be using this store."""
    return engine.dialect.name == "postgresql"


def take(engine: Engine, home: Path, what: str, on_loss: Callable[[], None] = lambda: None) -> Lock | None:
    """None if someone else has it. Any thread may release it."""
    if is_shared(engine):
        from kernelgate.service.store import advisory

        return advisory.take(engine, what, on_loss)
    lock = FileLock(home / f"{what}.lock", timeout=0, mode=privacy.lock_mode(home), thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


@contextlib.contextmanager
def exclusive(engine: Engine, home: Path, what: str, waiting: Waiting | None = None) -> Iterator[None]:
    """Waits for its turn."""
    if (lock := take(engine, home, what, on_loss := _stopper())) is None:
        where = "on this database" if is_shared(engine) else f"in {home}"
        with waiting(f"Waiting for another {what} {where}") if waiting else contextlib.nullcontext():
            pause = _FIRST_PAUSE
            with _interrupted_by_disconnection(engine):
                while (lock := take(engine, home, what, on_loss)) is None:
                    time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
    with _holding(engine, lock):
        yield


@contextlib.contextmanager
def at_once(engine: Engine, home: Path, what: str) -> Iterator[Lock]:
    """As `exclusive`, but it raises Taken where that would wait."""
    if (lock := take(engine, home, what, _stopper())) is None:
        raise Taken(f"another process has the lock on {what}")
    with _holding(engine, lock):
        yield lock


@contextlib.contextmanager
def _holding(engine: Engine, lock: Lock) -> Iterator[None]:
    try:
        with _interrupted_by_disconnection(engine):
            yield
    except (KeyboardInterrupt, DBAPIError):
        if lock.is_locked or not _in_main_thread():
            raise
        raise Lost from None
    finally:
        lock.release()


@contextlib.contextmanager
def _interrupted_by_disconnection(engine: Engine) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        # With no statement, it was an attempt to connect.
        if is_shared(engine) and _in_main_thread() and (error.connection_invalidated or error.statement is None):
            raise Lost from None
        raise


def _stopper() -> Callable[[], None]:
    return _stop_once if _in_main_thread() and callable(signal.getsignal(signal.SIGTERM)) else lambda: None


def _in_main_thread() -> bool:
    """That is where a command or a run works, to be stopped as a cancelled one is. Others look at `is_locked`."""
    return threading.current_thread() is threading.main_thread()


def _stop_once() -> None:
    """Its locks are lost together, and a second signal would cut its cleaning up short."""
    if _stopped.acquire(blocking=False):
        os.kill(os.getpid(), signal.SIGTERM)

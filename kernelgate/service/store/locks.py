"""Locks among all the processes that share a store."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Engine


@contextlib.contextmanager
def exclusive(
    engine: Engine, home: Path, what: str, waiting: Callable[[str], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    lock = FileLock(home / f"{what}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        with waiting(f"Waiting for another {what} in {home}"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()

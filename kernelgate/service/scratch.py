"""Temporary folders that don't pile up: one whose process was killed is deleted when the next is made."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCKED = "kernelgate-", ".scratch"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        made = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # It gets the name that others look for only once it has the lock, and never where there are no locks.
        with contextlib.suppress(OSError):
            stack.enter_context(_locked(made))
            made = made.rename(made.with_suffix(_LOCKED))
        stack.callback(shutil.rmtree, made, ignore_errors=True)
        for other in made.parent.glob(f"{_PREFIX}*{_LOCKED}"):
            with contextlib.suppress(OSError):
                if other != made and other.lstat().st_uid == os.getuid():
                    with _locked(other):
                        shutil.rmtree(other)
        yield made


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

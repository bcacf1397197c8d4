"""Workers that are started before their job comes. Importing torch takes longer than many a round of timings."""

import os
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_MOST = 3  # the last rounds of a check are so short that one wouldn't be ready in time
_CORES_EACH = 4


class Worker(Protocol):
    def is_running(self) -> bool: ...
    def stop(self) -> None: ...


W = TypeVar("W", bound=Worker)


def room(gpu: str | None) -> int:
    """How many may import at once and leave a timing its own cores. A CPU's ops use them all."""
    return 0 if gpu is None else max(0, min(_MOST, len(os.sched_getaffinity(0)) // _CORES_EACH - 1))


class Spares(Generic[W]):
    """They are all for one kind of job, the latest."""

    def __init__(self) -> None:
        self._kind: Hashable = None
        self._waiting: list[W] = []

    def take(self, kind: Hashable) -> W | None:
        while self._waiting and kind == self._kind:
            if (worker := self._waiting.pop(0)).is_running():
                return worker
            worker.stop()
        return None

    def fill(self, kind: Hashable, count: int, start: Callable[[], W]) -> None:
        if kind != self._kind:
            self.close()
            self._kind = kind
        while len(self._waiting) < count:
            self._waiting.append(start())

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().stop()

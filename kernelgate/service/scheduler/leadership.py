"""Which of the services on one database is the leader: the one that holds the store's `serve` lock."""

import logging
import time
from pathlib import Path

from sqlalchemy import Engine

from kernelgate.service.store import database, locks
from kernelgate.service.store.schema import now

_log = logging.getLogger("kernelgate")


class Leadership:
    def __init__(self, engine: Engine, home: Path) -> None:
        self._engine, self._home = engine, home
        self.lock: locks.Lock | None = None
        self.since, self.since_monotonic = now(), 0.0
        self.outdated = False  # a newer release has migrated the database

    @property
    def held(self) -> bool:
        return (lock := self.lock) is not None and lock.is_locked

    def try_to_take(self) -> None:
        """An outdated replica gives it up: its runs would be refused, and it would keep upgraded ones from leading."""
        if self.lock and not self.lock.is_locked:
            _log.warning("This replica lost its lock in the database, and no longer leads")
            self.release()
        with database.session_on(self._engine) as db:
            before, self.outdated = self.outdated, not database.is_ours(db.connection())
            if self.outdated:
                self.release()
                if not before:
                    _log.warning("Another release of kernelgate has migrated the database, so this replica won't lead")
            elif not self.lock and (lock := locks.take(self._engine, self._home, "serve")):
                self.since, self.since_monotonic = now(), time.monotonic()
                self.lock = lock

    def release(self) -> None:
        lock, self.lock = self.lock, None
        if lock:
            lock.release()

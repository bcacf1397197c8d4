"""A PostgreSQL advisory lock, held as a lease.

It has a connection to itself, which a thread uses each second. The server drops one that it hasn't heard from for
LEASE_SECONDS, so a frozen or cut-off holder blocks nobody for long. A holder that gets no answer gives up sooner than
that, with time to stop its run before another can begin.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from typing import cast

import psycopg
import sqlalchemy

from kernelgate.service.store import postgres

BEAT_SECONDS, ANSWER_SECONDS, LEASE_SECONDS = 1.0, 10.0, 30.0

# Locks are the whole database's, and each schema in it may hold a store of its own.
_TAKE = """
SELECT key, set_config('idle_session_timeout', %(lease)s, false) FROM (
    SELECT %(key)s::bigint # coalesce(max(oid::bigint), 0) AS key FROM pg_namespace WHERE nspname = current_schema()
) AS ours WHERE pg_try_advisory_lock(key)
"""


def take(engine: sqlalchemy.Engine, what: str, on_loss: Callable[[], None]) -> "Advisory | None":
    key = int.from_bytes(hashlib.sha256(f"kernelgate {what}".encode()).digest()[:8], signed=True)
    connection = engine.connect()
    try:
        found = connection.exec_driver_sql(_TAKE, {"key": key, "lease": f"{LEASE_SECONDS:g}s"}).first()
        if found:
            return Advisory(connection, found.key, on_loss)
    except BaseException:
        connection.invalidate()  # it may have the lock, which mustn't go back to the pool
        connection.close()
        raise
    connection.close()
    return None


class Advisory:
    def __init__(self, connection: sqlalchemy.Connection, key: int, on_loss: Callable[[], None]) -> None:
        self._connection, self._key, self._on_loss = connection, key, on_loss
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lock", daemon=True)
        self._thread.start()

    @property
    def is_locked(self) -> bool:
        return not self._over.is_set()

    def release(self) -> None:
        self._over.set()
        self._thread.join()

    def _keep(self) -> None:
        driver = cast(postgres.Connection, self._connection.connection.driver_connection)
        usual, driver.patience = driver.patience, ANSWER_SECONDS
        with contextlib.closing(self._connection):
            try:
                while not self._over.wait(BEAT_SECONDS):
                    driver.execute("SELECT 1")
                unlock = "SELECT pg_advisory_unlock(%s::bigint), set_config('idle_session_timeout', '0', false)"
                driver.execute(unlock, [self._key])
                driver.patience = usual
            except psycopg.Error:
                self._connection.invalidate()
                if self.is_locked:
                    self._over.set()
                    self._on_loss()

"""Opening the database, and bringing it up to date."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, event, inspect
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from kernelgate.service.errors import BadInput, Unfinished
from kernelgate.service.store import json_text, locks

_MIGRATIONS = Path(__file__).with_name("migrations")
_FORMS = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:///PATH"


@contextlib.contextmanager
def connect(home: Path) -> Iterator[Session]:
    """A session on an up-to-date database. Whoever writes, commits."""
    engine = open_engine(home)
    try:
        with session_on(engine) as session:
            yield session
    finally:
        engine.dispose()


def open_engine(home: Path) -> Engine:
    """On an up-to-date database. Threads may share it, and the caller disposes of it."""
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unfinished(f"the state folder {home} can't be made ({error.strerror}); set KERNELGATE_HOME") from None
    engine = _engine(home)
    try:
        with _explained(engine):
            if not _is_current(engine):
                with locks.exclusive(engine, home, "migrate"):
                    _migrate(engine)
    except BaseException:
        engine.dispose()
        raise
    return engine


@contextlib.contextmanager
def session_on(engine: Engine) -> Iterator[Session]:
    with _explained(engine), Session(engine, expire_on_commit=False) as session:
        yield session


def is_ours(connection: Connection) -> bool:
    """Whether its schema is this release's. Asked without Alembic, which is slow to import."""
    return bool(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == _newest())


@contextlib.contextmanager
def _explained(engine: Engine) -> Iterator[None]:
    name = engine.get_execution_options()["kernelgate_name"]
    try:
        yield
    except DBAPIError as error:
        # PostgreSQL's whole message may quote the statement or a row.
        cause = getattr(getattr(error.orig, "diag", None), "message_primary", None) or str(error.orig)
        raise Unfinished(f"the database {name} can't be used: {' '.join(cause.split())}") from None
    except locks.Lost:
        raise Unfinished(f"the connection to the database {name} was lost; what it had stored is kept") from None


def _engine(home: Path) -> Engine:
    url = os.environ.get("KERNELGATE_DATABASE_URL", "").strip()
    scheme = url.partition("://")[0].partition("+")[0].lower()
    if scheme in ("postgresql", "postgres") and "://" in url:
        engine, name = _postgres(url)
    elif scheme == "sqlite" or not url:
        engine = _sqlite(url or URL.create("sqlite", database=str(home / "kernelgate.db")))
        name = engine.url.render_as_string()
    else:
        raise BadInput(f"KERNELGATE_DATABASE_URL can't be used: write it as {_FORMS}")
    engine.update_execution_options(kernelgate_name=name)
    return engine


def _postgres(url: str) -> tuple[Engine, str]:
    try:
        from kernelgate.service.store import postgres
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(
            f"KERNELGATE_DATABASE_URL names PostgreSQL, whose driver can't be loaded ({cause}); "
            "install kernelgate with its postgres extra, as in pip install '.[postgres]'"
        ) from None
    return postgres.engine_for(url)


def _sqlite(address: str | URL) -> Engine:
    try:
        # The web server's threads bound the connections. A pool that made them wait could starve those that hold one.
        engine = create_engine(
            address,
            poolclass=QueuePool,
            max_overflow=-1,
            json_serializer=json_text.dumps,
            json_deserializer=json_text.loads,
        )
    except (ArgumentError, ImportError, ValueError):
        raise BadInput(f"KERNELGATE_DATABASE_URL can't be used: write it as {_FORMS}") from None
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA busy_timeout = 30000")


@functools.cache
def _newest() -> str:
    """A migration's file name starts with its revision."""
    return max(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))


def _is_current(engine: Engine) -> bool:
    with engine.connect() as connection:
        return inspect(connection).has_table("alembic_version") and is_ours(connection)


def _migrate(engine: Engine) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.migration import MigrationContext
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    with engine.begin() as connection:
        current = MigrationContext.configure(connection).get_current_revision()
        if current == scripts.get_current_head():
            return
        if current is not None and current not in {script.revision for script in scripts.walk_revisions()}:
            raise Unfinished(f"the database is from a newer kernelgate (schema {current}), and was left untouched")
        if locks.is_shared(engine):  # a large table may take longer than any query should
            driver: Any = connection.connection.driver_connection
            driver.without_limits()
            connection.detach()
        else:  # SQLite's driver would otherwise commit each CREATE TABLE by itself
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")

"""Opening the database, and bringing it up to date."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Engine, QueuePool, create_engine, event, inspect
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from kernelgate.service.errors import BadInput, Unfinished

_MIGRATIONS = Path(__file__).with_name("migrations")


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
                with FileLock(home / "migrate.lock"):
                    _migrate(engine)
    except BaseException:
        engine.dispose()
        raise
    return engine


@contextlib.contextmanager
def session_on(engine: Engine) -> Iterator[Session]:
    with _explained(engine), Session(engine, expire_on_commit=False) as session:
        yield session


@contextlib.contextmanager
def _explained(engine: Engine) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise Unfinished(f"the database {engine.url.render_as_string()} can't be used: {error.orig}") from None


def _engine(home: Path) -> Engine:
    url = os.environ.get("KERNELGATE_DATABASE_URL", "").strip()
    try:
        # The web server's threads bound the connections. A pool that made them wait could starve those that hold one.
        address = url or URL.create("sqlite", database=str(home / "kernelgate.db"))
        engine = create_engine(address, poolclass=QueuePool, max_overflow=-1, pool_pre_ping=bool(url))
    except (ArgumentError, ImportError, ValueError) as error:
        raise BadInput(f"KERNELGATE_DATABASE_URL can't be used: {str(error).replace(url, 'it')}") from None
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA busy_timeout = 30000")


def _is_current(engine: Engine) -> bool:
    """Asked without Alembic, which is slow to import. A migration's file name starts with its revision."""
    newest = max(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    with engine.connect() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return False
        return bool(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == newest)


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
        if engine.dialect.name == "sqlite":  # its driver would otherwise commit each CREATE TABLE by itself
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")

"""Opening the database, and bringing it up to date."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, ExceptionContext, QueuePool, create_engine, event, inspect
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from kernelgate.service.core.errors import BadInput, Unfinished
from kernelgate.service.store import backups, flags, format_guard, json_text, locks, privacy
from kernelgate.service.store.schema import Base

_MIGRATIONS = Path(__file__).with_name("migrations")
_FORMS = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:///PATH"

Database = Session  # what the layers above hold, and hand to the store's functions
_sessions = sessionmaker(expire_on_commit=False)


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
    privacy.protect_folder(home)
    try:
        with _explained(engine):
            if _revision(engine) != _newest():
                with locks.exclusive(engine, home, "migrate"):
                    _migrate(engine, home)
        _publish_safety_pins(engine, home)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _publish_safety_pins(engine: Engine, home: Path) -> None:
    """A state folder that can't be written still opens for reading."""
    with session_on(engine) as db, contextlib.suppress(OSError, format_guard.NewerData):
        flags.catch_up(db, home)


@contextlib.contextmanager
def session_on(engine: Engine) -> Iterator[Session]:
    with _explained(engine), _sessions(bind=engine) as session:
        yield session


def save(db: Session, row: Base) -> None:
    """Add one row, new or changed, and commit."""
    db.add(row)
    db.commit()


def is_ours(connection: Connection) -> bool:
    """Whether its schema is this release's. Asked without Alembic, which is slow to import."""
    return bool(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == _newest())


@event.listens_for(_sessions, "before_commit")
def _require_ours(session: Session) -> None:
    """A newer release may have migrated it since this process opened it."""
    session.flush()  # a migration can't get in between a write and its commit
    if not is_ours(session.connection()):
        raise format_guard.NewerData("a newer kernelgate has migrated the database, so this one writes no more to it")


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
        engine = _sqlite(url or URL.create("sqlite", database=str(home / privacy.DATABASE)))
        name = engine.url.render_as_string()
        if (path := engine.url.database or ":memory:") != ":memory:":
            privacy.protect_database(Path(path.removeprefix("file:") if "uri" in engine.url.query else path))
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
    event.listen(engine, "handle_error", _reopen_if_read_only)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA busy_timeout = 30000")


def _reopen_if_read_only(context: ExceptionContext) -> None:
    """A connection that was opened while the disk was read-only stays so for good."""
    if getattr(context.original_exception, "sqlite_errorname", None) == "SQLITE_READONLY":
        context.is_disconnect = True


@functools.cache
def _revisions() -> list[str]:
    """A migration's file name starts with its revision."""
    return sorted(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))


def _newest() -> str:
    return _revisions()[-1]


def _revision(engine: Engine) -> str | None:
    """None for a new database."""
    with engine.connect() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return None
        found: str | None = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if found is not None and found not in _revisions():
        raise format_guard.NewerData(
            f"the database is from a newer kernelgate (schema {found}), and was left untouched; "
            "upgrade kernelgate, or restore the backup that the newer one made"
        )
    return found


def _migrate(engine: Engine, home: Path) -> None:
    if (current := _revision(engine)) == _newest():  # another process had the lock first
        return
    if current is not None:
        path = backups.make(engine, home, current)
        logging.getLogger("kernelgate").warning("Migrating the database; its backup is %s", path)
    _upgrade(engine, "head")


def _upgrade(engine: Engine, revision: str) -> None:
    """In one transaction, so that a failure or a kill leaves the database as it was."""
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    with engine.begin() as connection:
        if locks.is_shared(engine):  # a large table may take longer than any query should
            driver: Any = connection.connection.driver_connection
            driver.without_limits()
            connection.detach()
        else:  # SQLite's driver would otherwise commit each CREATE TABLE by itself
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, revision)

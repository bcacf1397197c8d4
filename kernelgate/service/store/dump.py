"""A PostgreSQL store as a script for psql.

pg_dump won't do: a machine that runs kernelgate seldom has it, and it refuses a server that is newer than itself.
"""

from typing import BinaryIO, cast

import psycopg
from sqlalchemy import Connection, Engine, MetaData, Table
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable

from kernelgate.service.store import postgres

# An extension, or another program, may have tables in the same schema.
_OURS = """
SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tableowner IN (
    SELECT tableowner FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'alembic_version'
)
"""


def write(engine: Engine, stream: BinaryIO) -> None:
    """It is of one moment, whatever other replicas write meanwhile."""
    with engine.connect() as connection:
        driver = cast(postgres.Connection, connection.connection.driver_connection)
        connection.detach()
        try:
            driver.without_limits()
            driver.set(DateStyle="ISO")
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            found = MetaData()
            found.reflect(connection, only=list(connection.exec_driver_sql(_OURS).scalars()))
            stream.write(b"\\set ON_ERROR_STOP on\nSET client_encoding = 'UTF8';\nBEGIN;\n")
            for table in found.sorted_tables:
                _write_table(connection, driver, table, stream)
            stream.write(b"COMMIT;\n")
        except psycopg.Error as error:
            connection.invalidate()
            raise DBAPIError(None, None, error) from None


def _write_table(connection: Connection, driver: postgres.Connection, table: Table, stream: BinaryIO) -> None:
    def say(statement: object) -> None:
        stream.write(f"{statement};\n".encode())

    name = connection.dialect.identifier_preparer.format_table(table)
    say(CreateTable(table).compile(connection))
    say(f"COPY {name} FROM stdin")
    with driver.cursor().copy(f"COPY {name} TO STDOUT".encode()) as rows:
        stream.writelines(rows)
    stream.write(b"\\.\n")
    for index in sorted(table.indexes, key=lambda index: str(index.name)):
        say(CreateIndex(index).compile(connection))
    if (column := table.autoincrement_column) is not None:
        say(f"SELECT setval(pg_get_serial_sequence('{name}', '{column.name}'), max({column.name})) FROM {name}")

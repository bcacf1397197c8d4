from typing import Any

from alembic import context
from sqlalchemy import Column, Text
from sqlalchemy.ext.compiler import compiles

from kernelgate.service.store.schema import Base


@compiles(Text, "postgresql")
def _text(_type: Text, _compiler: object, **options: Any) -> str:
    """Columns sort as SQLite's do, whatever the database's locale."""
    return 'TEXT COLLATE "C"' if isinstance(options.get("type_expression"), Column) else "TEXT"


context.configure(
    connection=context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()

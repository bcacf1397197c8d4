"""When each stack's flags were last published, for the replicas that follow them."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("stacks", sa.Column("published", sa.DateTime(), nullable=True))
    op.execute("UPDATE stacks SET published = last_seen WHERE id IN (SELECT stack_id FROM flags)")

"""What the running service keeps: runs and their logs, schedules, pins and alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "logs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_logs_run_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_logs")),
    )
    op.create_index(op.f("ix_logs_run_id"), "logs", ["run_id"], unique=False)
    op.add_column("flips", sa.Column("action", sa.Text(), nullable=True))
    op.add_column("flips", sa.Column("who", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("status", sa.Text(), server_default="interrupted", nullable=False))
    op.add_column("runs", sa.Column("trigger", sa.Text(), server_default="cli", nullable=False))
    op.add_column("runs", sa.Column("who", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("why", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("request", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("progress", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("summary", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("error", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("cancelled_by", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("cancelled_why", sa.Text(), nullable=True))
    op.create_index(op.f("ix_runs_status"), "runs", ["status"], unique=False)
    op.execute("UPDATE runs SET status = 'done' WHERE finished IS NOT NULL")

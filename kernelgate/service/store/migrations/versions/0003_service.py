"""What the running service keeps: runs and their logs, schedules, pins and alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("severity", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("due", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_deliveries")),
    )
    op.create_index(op.f("ix_deliveries_status"), "deliveries", ["status"], unique=False)
    op.create_table(
        "destinations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("since", sa.DateTime(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_destinations")),
    )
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
    op.create_table(
        "notices",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=True),
        sa.Column("to_send", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_notices_run_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_notices")),
    )
    op.create_index(op.f("ix_notices_at"), "notices", ["at"], unique=False)
    op.create_index(op.f("ix_notices_to_send"), "notices", ["to_send"], unique=False)
    op.create_table(
        "pins",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("stack_id", sa.Text(), nullable=False),
        sa.Column("flag", sa.Text(), nullable=False),
        sa.Column("bucket", sa.Text(), nullable=True),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("why", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("buckets", sa.JSON(), nullable=False),
        sa.Column("lapsed", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["stack_id"], ["stacks.id"], name=op.f("fk_pins_stack_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_pins")),
    )
    op.create_index(op.f("ix_pins_stack_id"), "pins", ["stack_id"], unique=False)
    op.create_table(
        "schedules",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("mark", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=True),
        sa.Column("since", sa.DateTime(), nullable=True),
        sa.Column("last_success", sa.DateTime(), nullable=True),
        sa.Column("last_failure", sa.DateTime(), nullable=True),
        sa.Column("last_error", sa.Text(), nullable=True),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_schedules_run_id")),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_schedules")),
    )
    op.create_table(
        "source_states",
        sa.Column("source_id", sa.Integer(), nullable=False),
        sa.Column("failing", sa.Boolean(), nullable=False),
        sa.Column("stale", sa.Boolean(), nullable=False),
        sa.Column("polled", sa.DateTime(), nullable=True),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["source_id"], ["sources.id"], name=op.f("fk_source_states_source_id")),
        sa.PrimaryKeyConstraint("source_id", name=op.f("pk_source_states")),
    )
    op.add_column("events", sa.Column("noticed", sa.Boolean(), server_default="1", nullable=False))
    op.create_index(op.f("ix_events_noticed"), "events", ["noticed"], unique=False)
    op.add_column("flips", sa.Column("action", sa.Text(), nullable=True))
    op.add_column("flips", sa.Column("who", sa.Text(), nullable=True))
    op.add_column("flips", sa.Column("pin", sa.Text(), nullable=True))
    op.add_column("flips", sa.Column("noticed", sa.Boolean(), server_default="1", nullable=False))
    op.create_index(op.f("ix_flips_flag"), "flips", ["flag"], unique=False)
    op.create_index(op.f("ix_flips_noticed"), "flips", ["noticed"], unique=False)
    op.create_index(op.f("ix_flips_run_id"), "flips", ["run_id"], unique=False)
    op.add_column("inspections", sa.Column("at", sa.DateTime(), nullable=True))
    op.add_column("inspections", sa.Column("noticed", sa.Boolean(), server_default="1", nullable=False))
    op.create_index(op.f("ix_inspections_noticed"), "inspections", ["noticed"], unique=False)
    op.create_index(op.f("ix_probes_retired"), "probes", ["retired", "stack_id"], unique=False)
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
    op.add_column("runs", sa.Column("resumptions", sa.Integer(), server_default="0", nullable=False))
    op.add_column("runs", sa.Column("noticed", sa.Boolean(), server_default="1", nullable=False))
    op.create_index(op.f("ix_runs_noticed"), "runs", ["noticed"], unique=False)
    op.create_index(op.f("ix_runs_status"), "runs", ["status"], unique=False)
    op.create_index(op.f("ix_timings_name"), "timings", ["name"], unique=False)
    op.create_index(op.f("ix_timings_run_id"), "timings", ["run_id"], unique=False)
    op.execute("UPDATE runs SET status = 'done' WHERE finished IS NOT NULL")

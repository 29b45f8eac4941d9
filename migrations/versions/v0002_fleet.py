"""Rate limits on keys, workers' slots and state, task loops' heartbeats, an index for retention, and query plans."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("requests_per_minute", sa.Integer()))
    op.add_column("api_keys", sa.Column("tokens_per_minute", sa.Integer()))
    op.add_column("workers", sa.Column("slots", sa.Integer(), server_default="64", nullable=False))
    op.add_column("workers", sa.Column("draining", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("workers", sa.Column("gate_closed", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_table(
        "task_loops",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_task_loops")),
    )
    op.create_index(op.f("ix_batches_ended_at_model"), "batches", ["ended_at", "model"])
    if op.get_bind().dialect.name == "postgresql":
        # With statistics on `batch`, the planner estimates one row for any batch that is newer than they are, and so
        # scans the whole batch to find a single item. Without statistics, it expects every batch to be large.
        for table in ("items", "payloads", "results"):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN batch SET STATISTICS 0")

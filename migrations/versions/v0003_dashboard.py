"""Rules on keys, prices and cost, the dashboard's history and sessions, and each attempt at a webhook."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _add_columns()
    op.execute(sa.text("UPDATE results SET failed = true WHERE substr(body, 1, 1) = :tag").bindparams(tag=b"\x03"))
    is_set = sa.text("failed IS NOT NULL")
    op.create_index(
        "ix_results_failed", "results", ["failed", "batch", "number"], sqlite_where=is_set, postgresql_where=is_set
    )
    op.create_table(
        "sessions",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("key_digest", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_sessions")),
    )
    op.create_table(
        "admin_actions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_admin_actions")),
        sqlite_autoincrement=True,
    )
    sums = ("seconds", "sync_s", "queued_s", "probed_s", "others_s", "utilized_s", "items", "queued_tokens")
    op.create_table(
        "activity",
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Double(), nullable=False) for name in sums),
        sa.PrimaryKeyConstraint("device", "at", "worker", name=op.f("pk_activity")),
        sqlite_with_rowid=False,
    )
    op.create_index(op.f("ix_activity_at"), "activity", ["at"])
    op.create_table(
        "latencies",
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("measure", sa.Text(), nullable=False),
        sa.Column("beside_queue", sa.Boolean(), nullable=False),
        sa.Column("bin", sa.Integer(), nullable=False),
        sa.Column("requests", sa.BigInteger(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("model", "measure", "beside_queue", "bin", "at", name=op.f("pk_latencies")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempts",
        sa.Column("delivery", sa.BigInteger(), nullable=False),
        sa.Column("token", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("outcome", sa.Text()),
        sa.Column("seconds", sa.Double()),
        sa.Column("excerpt", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["delivery"], ["deliveries.id"], name=op.f("fk_attempts_delivery"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("delivery", "token", name=op.f("pk_attempts")),
    )


def _add_columns() -> None:
    for name in ("name", "hint"):
        op.add_column("api_keys", sa.Column(name, sa.Text(), server_default=sa.text("''"), nullable=False))
    for name in ("priced_requests", "nanodollars"):
        op.add_column("usage", sa.Column(name, sa.BigInteger(), server_default="0", nullable=False))
    op.add_column("api_keys", sa.Column("expires_at", sa.Double()))
    op.add_column("api_keys", sa.Column("revoked_at", sa.Double()))
    op.add_column("api_keys", sa.Column("models", sa.JSON()))
    op.add_column("api_keys", sa.Column("token_budget", sa.BigInteger()))
    op.add_column("api_keys", sa.Column("max_queued_items", sa.BigInteger()))
    op.add_column("api_keys", sa.Column("tier", sa.Text()))
    op.add_column("models", sa.Column("prices", sa.LargeBinary()))
    op.add_column("workers", sa.Column("snapshot", sa.LargeBinary()))
    op.add_column("results", sa.Column("failed", sa.Boolean()))
    op.add_column("endpoints", sa.Column("old_secret", sa.Text()))
    op.add_column("endpoints", sa.Column("old_secret_until", sa.Double()))

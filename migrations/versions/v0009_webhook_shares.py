"""Indexes that find an account's due deliveries, and a receiver's, without reading any other's backlog."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    pending = sa.text("due_at IS NOT NULL")
    for name, first in (("account", "substr(receiver, 1, 32)"), ("receiver", "receiver")):
        columns = [sa.text(first), sa.text("due_at")]
        op.create_index(
            f"ix_deliveries_{name}_due", "deliveries", columns, sqlite_where=pending, postgresql_where=pending
        )

"""Files, batches with a deadline or an input to validate, and Cloudflare's event subscriptions."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_COLUMNS: dict[str, dict[str, Any]] = {
    "batches": {
        "api": sa.Text(),
        "details": sa.LargeBinary(),
        "deadline": sa.Double(),
        "ending": sa.Text(),
        "errors": sa.LargeBinary(),
        "input_file": sa.BigInteger(),
        "validated_at": sa.Double(),
    },
    "endpoints": {"queue": sa.Text(), "model": sa.Text(), "disabled": sa.Boolean(), "updated_at": sa.Double()},
    "deliveries": {"offered_at": sa.Double()},
}


def upgrade() -> None:
    for table, columns in _COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    _index_where_set("ix_deliveries_offered", "deliveries", "offered_at", "receiver")
    op.create_table(
        "files",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("public_id", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("name", sa.LargeBinary()),
        sa.Column("size", sa.BigInteger()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("batch", sa.BigInteger()),
        sa.Column("of_failures", sa.Boolean()),
        sa.Column("keep_s", sa.Double()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_files")),
        sa.UniqueConstraint("public_id", name=op.f("uq_files_public_id")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_files_account_id"), "files", ["account", "id"])
    _index_where_set("ix_files_expiring", "files", "expires_at")
    _index_where_set("ix_files_of_batch", "files", "batch")
    op.create_table(
        "file_chunks",
        sa.Column("file", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("file", "number", name=op.f("pk_file_chunks")),
    )


def _index_where_set(name: str, table: str, *columns: str) -> None:
    is_set = sa.text(f"{columns[0]} IS NOT NULL")
    op.create_index(name, table, list(columns), sqlite_where=is_set, postgresql_where=is_set)

"""The leases that silent workers held, and which of them ran alone."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("items", sa.Column("alone_token", sa.BigInteger()))
    op.create_table(
        "lost_leases",
        sa.Column("batch", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("alone", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("batch", "position", "worker", name=op.f("pk_lost_leases")),
    )
    op.create_index(op.f("ix_lost_leases_worker"), "lost_leases", ["worker"])

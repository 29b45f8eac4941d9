"""Each worker's role in disaggregated prefill."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("workers", sa.Column("role", sa.Text(), server_default="both", nullable=False))

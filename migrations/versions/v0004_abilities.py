"""What each model can do, and an alias's pooling."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("models", sa.Column("abilities", sa.LargeBinary()))
    op.add_column("aliases", sa.Column("pooling", sa.Text()))

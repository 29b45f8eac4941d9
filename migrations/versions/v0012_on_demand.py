"""On-demand models, and the devices that load them."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "on_demand_models",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("added_at", sa.Double()),
        sa.Column("removed", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("sync_called_at", sa.Double()),
        sa.Column("flex_called_at", sa.Double()),
        sa.PrimaryKeyConstraint("name", name="pk_on_demand_models"),
    )
    op.create_table(
        "on_demand_devices",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("state", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("draining", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_on_demand_devices"),
    )

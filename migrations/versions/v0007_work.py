"""Each account's work on each model, each item's size, and the request version that a batch needs."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

# See store/queue/filing.py.
_FILED_UNDER = "SELECT account || '/' || request_version FROM batches WHERE id = NEW.batch AND request_version > 1"
_TRIGGERS = {
    "sqlite": [
        f"""CREATE TRIGGER file_range_by_version AFTER INSERT ON ranges WHEN EXISTS ({_FILED_UNDER})
        BEGIN UPDATE ranges SET account = ({_FILED_UNDER}) WHERE id = NEW.id; END"""
    ],
    "postgresql": [
        f"""CREATE FUNCTION file_range_by_version() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN NEW.account := coalesce(({_FILED_UNDER}), NEW.account); RETURN NEW; END $$""",
        """CREATE TRIGGER file_range_by_version BEFORE INSERT ON ranges
        FOR EACH ROW EXECUTE FUNCTION file_range_by_version()""",
    ],
}


def upgrade() -> None:
    op.create_table(
        "account_work",
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("work", sa.Double(), nullable=False),
        sa.Column("recent_work", sa.Double(), nullable=False),
        sa.Column("recent_estimate", sa.Double(), nullable=False),
        sa.Column("recent_held_s", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("model", "account", name=op.f("pk_account_work")),
    )
    op.add_column("models", sa.Column("virtual_time", sa.Double()))
    op.add_column("batches", sa.Column("request_version", sa.Integer(), server_default="1", nullable=False))
    op.add_column("items", sa.Column("sequences", sa.Integer(), server_default="1", nullable=False))
    op.add_column("items", sa.Column("estimate", sa.Integer(), server_default="512", nullable=False))
    op.add_column("ranges", sa.Column("one_sequence_each", sa.Boolean()))
    for statement in _TRIGGERS[op.get_bind().dialect.name]:
        op.execute(statement)

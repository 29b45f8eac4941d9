"""Priorities, start times, weights and monthly budgets, and what it takes to say why a batch is not moving."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

# See store/queue/filing.py.
_FILING = """SELECT
    account || CASE WHEN held_at IS NOT NULL THEN '/held' WHEN request_version > 1 THEN '/' || request_version ELSE '' END,
    order_key
    FROM batches WHERE id = NEW.batch"""  # noqa: E501
_IS_SPECIAL = f"EXISTS ({_FILING} AND (held_at IS NOT NULL OR request_version > 1 OR order_key != 0))"
_TRIGGERS = {
    "sqlite": [
        "DROP TRIGGER file_range_by_version",
        f"""CREATE TRIGGER file_range AFTER INSERT ON ranges WHEN {_IS_SPECIAL}
        BEGIN UPDATE ranges SET (account, order_key) = ({_FILING}) WHERE id = NEW.id; END""",
    ],
    "postgresql": [
        "DROP FUNCTION file_range_by_version() CASCADE",
        f"""CREATE FUNCTION file_range() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN {_FILING} INTO NEW.account, NEW.order_key; RETURN NEW; END $$""",
        "CREATE TRIGGER file_range BEFORE INSERT ON ranges FOR EACH ROW EXECUTE FUNCTION file_range()",
    ],
}
_PRICE_BATCHES = sa.text("""UPDATE batches SET nanodollars = CAST(round(
    (prompt_tokens - cached_tokens) * :input + cached_tokens * :cached_input + completion_tokens * :output) AS BIGINT)
    WHERE model = :model AND (prompt_tokens + completion_tokens) * (:input + :cached_input + :output) < 9e15""")


def upgrade() -> None:
    for table, column in (
        ("accounts", sa.Column("weight", sa.Double(), server_default="1", nullable=False)),
        ("accounts", sa.Column("monthly_budget", sa.BigInteger())),
        ("accounts", sa.Column("announced_month", sa.Date())),
        ("accounts", sa.Column("announced_percent", sa.Integer(), server_default="0", nullable=False)),
        ("models", sa.Column("paused_at", sa.Double())),
        ("models", sa.Column("worker_left_at", sa.Double())),
        ("workers", sa.Column("gate_closed_at", sa.Double())),
        ("workers", sa.Column("request_version", sa.Integer(), server_default="1", nullable=False)),
        ("activity", sa.Column("work", sa.Double(), server_default="0", nullable=False)),
        ("batches", sa.Column("priority", sa.Integer(), server_default="0", nullable=False)),
        ("batches", sa.Column("order_key", sa.BigInteger(), server_default="0", nullable=False)),
        ("batches", sa.Column("not_before", sa.Double())),
        ("batches", sa.Column("held_at", sa.Double())),
        ("batches", sa.Column("progressed_at", sa.Double())),
        ("batches", sa.Column("item_estimate", sa.Integer(), server_default="512", nullable=False)),
        ("batches", sa.Column("max_sequence_tokens", sa.BigInteger())),
        ("batches", sa.Column("nanodollars", sa.BigInteger())),
        ("batches", sa.Column("retry_of", sa.Text())),
        ("ranges", sa.Column("order_key", sa.BigInteger(), server_default="0", nullable=False)),
    ):
        op.add_column(table, column)
    op.drop_index("ix_ranges_model_account_turn_id", "ranges")
    op.create_index("ix_ranges_claim_order", "ranges", ["model", "account", "order_key", "turn", "id"])
    op.create_index(op.f("ix_usage_account_day"), "usage", ["account", "day"])
    for name, table, columns, condition in (
        ("ix_batches_retries", "batches", ["retry_of"], "retry_of IS NOT NULL"),
        ("ix_api_keys_budgeted", "api_keys", ["account"], "token_budget IS NOT NULL"),
    ):
        op.create_index(name, table, columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))
    for statement in _TRIGGERS[op.get_bind().dialect.name]:
        op.execute(statement)
    _keep_costs()


def _keep_costs() -> None:
    """A batch showed its cost at its model's current prices. That figure becomes its stored cost."""
    connection = op.get_bind()
    for model, stored in connection.execute(sa.text("SELECT name, prices FROM models WHERE prices IS NOT NULL")).all():
        prices = json.loads(bytes(stored))
        scale = 1000.0 * (1 - prices.get("queued_discount", 0.5))
        per_token = {name: scale * prices[name] for name in ("input", "cached_input", "output")}
        connection.execute(_PRICE_BATCHES, {"model": model, **per_token})

"""The schema. A change here needs a migration, and a test checks that the two agree.

Whatever a client wrote is kept as bytes, because PostgreSQL's text and jsonb refuse NUL.
"""

from typing import Any

import sqlalchemy as sa

from slackwater.store.database import Now

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite counts up only a column that is declared INTEGER, which is 64 bits wide there.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, *arguments: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *arguments, nullable=False, **options)


def _counter(name: str) -> sa.Column[int]:
    return _required(name, sa.BigInteger, server_default="0")


def _index_where_set(name: str, *columns: str) -> sa.Index:
    """An index of only the rows whose first column is set, so that finished rows cost it nothing."""
    condition = sa.text(f"{columns[0]} IS NOT NULL")
    return sa.Index(name, *columns, sqlite_where=condition, postgresql_where=condition)


accounts = sa.Table(
    "accounts",
    metadata,
    _required("id", sa.Text, primary_key=True),
    _required("name", sa.Text, unique=True),
    _required("webhook_secret", sa.Text),
    _required("created_at", sa.Double),
    _required("weight", sa.Double, server_default="1"),
    sa.Column("monthly_budget", sa.BigInteger),  # In nanodollars.
    # The highest threshold of the budget that has been announced, and for which month.
    sa.Column("announced_month", sa.Date),
    _required("announced_percent", sa.Integer, server_default="0"),
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    _required("id", sa.Text, primary_key=True),
    _required("account", sa.Text, sa.ForeignKey("accounts.id")),
    _required("digest", sa.LargeBinary, unique=True),
    _required("admin", sa.Boolean),
    _required("created_at", sa.Double),
    sa.Column("requests_per_minute", sa.Integer),
    sa.Column("tokens_per_minute", sa.Integer),
    _required("name", sa.Text, server_default=sa.text("''")),
    _required("hint", sa.Text, server_default=sa.text("''")),  # The secret's last characters.
    sa.Column("expires_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
    sa.Column("models", sa.JSON(none_as_null=True)),
    sa.Column("token_budget", sa.BigInteger),
    sa.Column("max_queued_items", sa.BigInteger),
    sa.Column("tier", sa.Text),
)
_HAS_BUDGET: dict[str, Any] = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text("token_budget IS NOT NULL"))
sa.Index("ix_api_keys_budgeted", api_keys.c.account, **_HAS_BUDGET)

sessions = sa.Table(
    "sessions",
    metadata,
    _required("digest", sa.LargeBinary, primary_key=True),
    _required("key_digest", sa.LargeBinary),  # Of the admin key that opened it, so that a new key ends it.
    _required("expires_at", sa.Double),
)

admin_actions = sa.Table(
    "admin_actions",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("at", sa.Double),
    _required("source", sa.Text),
    _required("action", sa.Text),
    sqlite_autoincrement=True,
)

internal_secrets = sa.Table(
    "internal_secrets",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("value", sa.Text),
)

models = sa.Table(
    "models",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("context_length", sa.Integer),
    _required("controls", sa.LargeBinary),
    _counter("turn"),  # Counts the model's claimed items; see store/queue/ready.py.
    sa.Column("virtual_time", sa.Double),  # See store/queue/fairness.py.
    _required("created_at", sa.Double),
    sa.Column("prices", sa.LargeBinary),
    sa.Column("abilities", sa.LargeBinary),  # `Capabilities`, as JSON.
    sa.Column("paused_at", sa.Double),
    sa.Column("worker_left_at", sa.Double),
)

aliases = sa.Table(
    "aliases",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("model", sa.Text, sa.ForeignKey("models.name")),
    sa.Column("pooling", sa.Text),
)

workers = sa.Table(
    "workers",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("id", sa.Text),
    _required("model", sa.Text),
    _required("url", sa.Text),
    _required("device_kind", sa.Text),
    sa.Column("device_uuid", sa.Text),
    _required("lease_s", sa.Double),
    _required("expires_at", sa.Double),  # When all the leases that the worker holds expire.
    _required("slots", sa.Integer, server_default="64"),
    _required("draining", sa.Boolean, server_default=sa.false()),
    _required("gate_closed", sa.Boolean, server_default=sa.false()),
    sa.Column("snapshot", sa.LargeBinary),
    _required("role", sa.Text, server_default="both"),
    sa.Column("gate_closed_at", sa.Double),
    _required("request_version", sa.Integer, server_default="1"),  # The newest that it can run.
)

# A model has a row once it has been added or removed at run time, or was called while it had no worker.
on_demand_models = sa.Table(
    "on_demand_models",
    metadata,
    _required("name", sa.Text, primary_key=True),
    sa.Column("added_at", sa.Double),
    _required("removed", sa.Boolean, server_default=sa.false()),
    sa.Column("sync_called_at", sa.Double),
    sa.Column("flex_called_at", sa.Double),
)

on_demand_devices = sa.Table(
    "on_demand_devices",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("state", sa.LargeBinary),  # `OnDemandDevice`, as JSON.
    _required("expires_at", sa.Double),
    _required("draining", sa.Boolean, server_default=sa.false()),
)

IS_LIVE = workers.c.expires_at > Now()

ACTIVITY_SLOT_S = 10
_RELEASED_SUMS = ("seconds", "sync_s", "queued_s", "probed_s", "others_s", "utilized_s", "items", "queued_tokens")
ACTIVITY_SUMS = (*_RELEASED_SUMS, "work")
"""The columns for the fields of `Activity`, in the same order."""

# `at` is the start of a slot of time, and each other number is a sum over that slot.
activity = sa.Table(
    "activity",
    metadata,
    _required("device", sa.Text, primary_key=True),
    _required("at", sa.BigInteger, primary_key=True, index=True),
    _required("worker", sa.Text, primary_key=True),
    _required("model", sa.Text),
    *(_required(name, sa.Double) for name in _RELEASED_SUMS),
    _required("work", sa.Double, server_default="0"),
    sqlite_with_rowid=False,
)

# Histograms of sync requests' timings.
latencies = sa.Table(
    "latencies",
    metadata,
    _required("model", sa.Text, primary_key=True),
    _required("measure", sa.Text, primary_key=True),
    _required("beside_queue", sa.Boolean, primary_key=True),
    _required("bin", sa.Integer, primary_key=True),
    _required("at", sa.BigInteger, primary_key=True),  # Last, so that summing over time needs no sort.
    _counter("requests"),
    sqlite_with_rowid=False,
)

task_loops = sa.Table(
    "task_loops",
    metadata,
    _required("name", sa.Text, primary_key=True),
    _required("expires_at", sa.Double),
)

# Beside the public statuses, a batch can be in two states in which no client sees it.
STAGING = "staging"
ABANDONED = "abandoned"
"""A failed submit, or a batch that was deleted or has expired. Its rows are waiting to be purged."""

batches = sa.Table(
    "batches",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("public_id", sa.Text, unique=True),
    _required("account", sa.Text, sa.ForeignKey("accounts.id")),
    _required("key_id", sa.Text),
    _required("model", sa.Text),
    _required("requested_model", sa.Text),
    _required("task", sa.Text),  # The model's task or, for a test webhook, the event type to imitate.
    _required("state", sa.Text),
    sa.Column("idempotency_key", sa.LargeBinary),
    sa.Column("body_digest", sa.LargeBinary),
    sa.Column("webhook_url", sa.Text),
    sa.Column("webhook_secret", sa.Text),
    _required("trusted", sa.Boolean),
    _counter("total"),
    _counter("succeeded"),
    _counter("failed"),
    _counter("cancelled"),
    _counter("prompt_tokens"),
    _counter("cached_tokens"),
    _counter("completion_tokens"),
    # NULL while clients can see the batch. Otherwise the time of its latest staged chunk, or when its purge is due.
    sa.Column("staged_at", sa.Double),
    _required("created_at", sa.Double),
    sa.Column("started_at", sa.Double),
    sa.Column("ended_at", sa.Double),
    sa.Column("api", sa.Text),  # Which OpenAI API made the batch. NULL for Workers AI.
    sa.Column("details", sa.LargeBinary),  # Fields of the request that the OpenAI API echoes back.
    sa.Column("deadline", sa.Double),
    sa.Column("ending", sa.Text),  # An `EndReason`, if the batch ended before its last result.
    sa.Column("errors", sa.LargeBinary),  # The errors that were found in its input file.
    sa.Column("input_file", sa.BigInteger),
    sa.Column("validated_at", sa.Double),  # When validation of the input file last made progress.
    _required("request_version", sa.Integer, server_default="1"),  # The oldest that can run all of its items.
    _required("priority", sa.Integer, server_default="0"),
    _counter("order_key"),  # See store/queue/order.py.
    sa.Column("not_before", sa.Double),
    sa.Column("held_at", sa.Double),  # Set while its ranges are hidden from claims; see store/queue/filing.py.
    sa.Column("progressed_at", sa.Double),  # When its latest result was stored.
    _required("item_estimate", sa.Integer, server_default="512"),  # The mean of its items' estimates.
    sa.Column("max_sequence_tokens", sa.BigInteger),  # See store/queue/reservations.py.
    sa.Column("nanodollars", sa.BigInteger),  # NULL until a result is stored while its model has prices.
    sa.Column("retry_of", sa.Text),  # The public id of the batch whose failed items it runs again.
    sa.UniqueConstraint("account", "idempotency_key"),
    sa.Index(None, "account", "id"),
    sa.Index(None, "ended_at", "model"),
    _index_where_set("ix_batches_staging", "staged_at"),
    _index_where_set("ix_batches_retries", "retry_of"),
    sqlite_autoincrement=True,
)

IS_OPEN = batches.c.ended_at.is_(None) & batches.c.staged_at.is_(None)
HAS_OPEN_BATCH = sa.exists().where(IS_OPEN, batches.c.model == models.c.name)
PENDING = batches.c.total - batches.c.succeeded - batches.c.failed
"""An open batch's items that are ready or leased."""

# `position` is an item's place in claim order, and `number` its place in the submit.
items = sa.Table(
    "items",
    metadata,
    _required("batch", sa.BigInteger, primary_key=True),
    _required("position", sa.Integer, primary_key=True),
    _required("number", sa.Integer),
    _counter("token"),
    _counter("crashes"),
    # The defaults are for items that release 73b6fa9 stored. See store/queue/work.py.
    _required("sequences", sa.Integer, server_default="1"),
    _required("estimate", sa.Integer, server_default="512"),
    sa.Column("worker", sa.Text),  # Set exactly while the item is leased.
    sa.Column("claimed_at", sa.Double),
    sa.Column("alone_token", sa.BigInteger),  # The token of the last lease under which it began to run alone.
    _index_where_set("ix_items_leased", "worker"),
    sqlite_with_rowid=False,
)

# Every id is greater than "". With both conditions, both databases read the index of leased items, not the table.
IS_LEASED = items.c.worker.is_not(None) & (items.c.worker > "")

# Items that a worker held when it went silent. Its rows are deleted if it comes back.
lost_leases = sa.Table(
    "lost_leases",
    metadata,
    _required("batch", sa.BigInteger, primary_key=True),
    _required("position", sa.Integer, primary_key=True),
    _required("worker", sa.Text, primary_key=True, index=True),
    _required("alone", sa.Boolean),
)

payloads = sa.Table(
    "payloads",
    metadata,
    _required("batch", sa.BigInteger, primary_key=True),
    _required("number", sa.Integer, primary_key=True),
    sa.Column("external_reference", sa.LargeBinary),
    _required("body", sa.LargeBinary),
)

results = sa.Table(
    "results",
    metadata,
    _required("batch", sa.BigInteger, primary_key=True),
    _required("number", sa.Integer, primary_key=True),
    _required("sequence", sa.Integer),  # From 1, in order of commit: it is given out under the batch's lock.
    _required("body", sa.LargeBinary),
    sa.Column("failed", sa.Boolean),  # True or NULL.
    sa.UniqueConstraint("batch", "sequence"),
    _index_where_set("ix_results_failed", "failed", "batch", "number"),
)

# Positions from `start` up to, but not including, `stop` are ready to be claimed.
ranges = sa.Table(
    "ranges",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("model", sa.Text),
    _required("account", sa.Text),  # A trigger may add a suffix to it; see store/queue/filing.py.
    _required("batch", sa.BigInteger, sa.ForeignKey("batches.id"), index=True),
    _required("start", sa.Integer),
    _required("stop", sa.Integer),
    _counter("turn"),
    sa.Column("one_sequence_each", sa.Boolean),  # If true, a claim can count its items without reading them.
    _counter("order_key"),  # Its batch's, which the same trigger copies.
    sa.Index("ix_ranges_claim_order", "model", "account", "order_key", "turn", "id"),
    sa.Index(None, "model", "id"),
    sqlite_autoincrement=True,
)

account_turns = sa.Table(
    "account_turns",
    metadata,
    _required("model", sa.Text, primary_key=True),
    _required("account", sa.Text, primary_key=True),
    _counter("turn"),
)

# The `recent_` columns are decaying sums over the account's items that reported their usage.
account_work = sa.Table(
    "account_work",
    metadata,
    _required("model", sa.Text, primary_key=True),
    _required("account", sa.Text, primary_key=True),
    *(_required(name, sa.Double) for name in ("work", "recent_work", "recent_estimate", "recent_held_s")),
)

usage = sa.Table(
    "usage",
    metadata,
    _required("account", sa.Text, primary_key=True),
    _required("key_id", sa.Text, primary_key=True),
    _required("model", sa.Text, primary_key=True),
    _required("tier", sa.Text, primary_key=True),
    _required("day", sa.Date, primary_key=True),
    _counter("requests"),
    _counter("prompt_tokens"),
    _counter("cached_tokens"),
    _counter("completion_tokens"),
    _counter("priced_requests"),  # Requests whose model had prices at the time.
    _counter("nanodollars"),
    sa.Index(None, "account", "day"),
)

endpoints = sa.Table(
    "endpoints",
    metadata,
    _required("id", sa.Text, primary_key=True),
    _required("account", sa.Text, sa.ForeignKey("accounts.id"), index=True),
    _required("name", sa.LargeBinary),
    _required("url", sa.Text),
    _required("secret", sa.Text),
    _required("event_types", sa.JSON),
    _required("trusted", sa.Boolean),
    _required("created_at", sa.Double),
    sa.Column("old_secret", sa.Text),
    sa.Column("old_secret_until", sa.Double),
    # Set for an event subscription. Without a `url` its events are pulled; with one, `secret` is a bearer token.
    sa.Column("queue", sa.Text),
    sa.Column("model", sa.Text),
    sa.Column("disabled", sa.Boolean),
    sa.Column("updated_at", sa.Double),
)

events = sa.Table(
    "events",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("batch", sa.BigInteger, sa.ForeignKey("batches.id"), index=True),
    _required("type", sa.Text),
    sa.Column("failure", sa.LargeBinary),
    _required("created_at", sa.Double),
    sqlite_autoincrement=True,
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("webhook_id", sa.Text),
    _required("event", sa.BigInteger, sa.ForeignKey("events.id"), index=True),
    _required("subscription", sa.Text),
    _required("receiver", sa.Text),
    _required("url", sa.Text),
    _required("secret", sa.Text),
    _required("trusted", sa.Boolean),
    _required("state", sa.Text, index=True),
    _counter("token"),
    _counter("attempts"),
    sa.Column("last_outcome", sa.Text),
    sa.Column("due_at", sa.Double),  # When the loop next acts on it; NULL once it is delivered or has failed.
    sa.Column("offered_at", sa.Double),  # Replaces `due_at` for a pull queue: when it next becomes visible.
    _index_where_set("ix_deliveries_offered", "offered_at", "receiver"),
    _index_where_set("ix_deliveries_due", "due_at", "receiver"),
    sqlite_autoincrement=True,
)
DELIVERY_ACCOUNT = sa.func.substr(deliveries.c.receiver, sa.literal_column("1"), sa.literal_column("32"))
"""A `receiver` starts with its account's id. Unlike a new column, that is also true of rows that 73b6fa9 writes."""
_PENDING_DELIVERY: dict[str, Any] = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text("due_at IS NOT NULL"))
sa.Index("ix_deliveries_account_due", DELIVERY_ACCOUNT, deliveries.c.due_at, **_PENDING_DELIVERY)
sa.Index("ix_deliveries_receiver_due", deliveries.c.receiver, deliveries.c.due_at, **_PENDING_DELIVERY)

attempts = sa.Table(
    "attempts",
    metadata,
    _required("delivery", sa.BigInteger, sa.ForeignKey("deliveries.id", ondelete="CASCADE"), primary_key=True),
    _required("token", sa.BigInteger, primary_key=True),
    _required("at", sa.Double),
    sa.Column("outcome", sa.Text),  # NULL until it ends, and for ever if its sender died.
    sa.Column("seconds", sa.Double),
    sa.Column("excerpt", sa.LargeBinary),
)

# An upload, which has chunks, or a view of a batch's results, which has none.
files = sa.Table(
    "files",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("public_id", sa.Text, unique=True),
    _required("account", sa.Text),
    sa.Column("name", sa.LargeBinary),  # NULL until an upload is whole.
    sa.Column("size", sa.BigInteger),
    _required("created_at", sa.Double),
    sa.Column("expires_at", sa.Double),
    sa.Column("batch", sa.BigInteger),
    sa.Column("of_failures", sa.Boolean),
    sa.Column("keep_s", sa.Double),  # From the end of its batch.
    sa.Index(None, "account", "id"),
    _index_where_set("ix_files_expiring", "expires_at"),
    _index_where_set("ix_files_of_batch", "batch"),
    sqlite_autoincrement=True,
)

file_chunks = sa.Table(
    "file_chunks",
    metadata,
    _required("file", sa.BigInteger, primary_key=True),
    _required("number", sa.Integer, primary_key=True),
    _required("data", sa.LargeBinary),
)

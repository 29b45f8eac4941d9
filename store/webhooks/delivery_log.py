"""Webhook deliveries as an operator sees them: each attempt with its answer, and the means to send again."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from slackwater.core.addresses import redact_url
from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import EventType
from slackwater.store.database import Database, Now
from slackwater.store.queue.events import NewEvent, Target, announce, hidden_batch
from slackwater.store.tables import accounts, attempts, batches, deliveries, endpoints, events
from slackwater.store.types import DeliveryState
from slackwater.store.webhooks.endpoints import ENDPOINT_DELETED
from slackwater.store.webhooks.outbox import PULLED, batch_subscription_id

Filter = Literal["delivered", "retrying", "failed"]

_DAY_S = 24 * 3600
_FILTERS: dict[Filter, sa.ColumnElement[bool]] = {
    "delivered": deliveries.c.state == DeliveryState.DELIVERED.value,
    "retrying": deliveries.c.due_at.is_not(None) & deliveries.c.last_outcome.is_not(None),
    "failed": deliveries.c.state == DeliveryState.FAILED.value,
}
_DELIVERIES = sa.select(
    deliveries, events.c.type, events.c.created_at, batches.c.public_id, accounts.c.name.label("account")
).select_from(deliveries.join(events).join(batches).join(accounts))


@dataclass(frozen=True, slots=True)
class AttemptRecord:
    at: float
    outcome: str | None
    """Null while the attempt is under way, or if its sender died."""
    seconds: float | None
    body: str
    """The start of the receiver's answer."""


@dataclass(frozen=True, slots=True)
class DeliveryRecord:
    id: int
    webhook_id: str
    event: str
    batch: str
    account: str
    url: str
    """The URL without its user, password and query."""
    state: str
    created_at: float
    due_at: float | None
    last_outcome: str | None
    attempts: list[AttemptRecord]


class DeliveryLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list(
        self, limit: int, *, before: int | None = None, state: Filter | None = None, batch: str | None = None
    ) -> list[DeliveryRecord]:
        """Newest first."""
        query = _DELIVERIES.order_by(deliveries.c.id.desc()).limit(limit)
        if before is not None:
            query = query.where(deliveries.c.id < before)
        if state is not None:
            query = query.where(_FILTERS[state])
        if batch is not None:
            query = query.where(batches.c.public_id == batch)
        with self._database.read() as connection:
            rows = connection.execute(query).all()
            made = defaultdict(list)
            tried = (
                sa.select(attempts).where(attempts.c.delivery.in_([row.id for row in rows])).order_by(attempts.c.token)
            )
            for each in connection.execute(tried):
                body = (each.excerpt or b"").decode(errors="replace")
                made[each.delivery].append(AttemptRecord(each.at, each.outcome, each.seconds, body))
        return [_to_record(row, made[row.id]) for row in rows]

    def failure_counts(self) -> tuple[int, int]:
        """Counts the deliveries being retried, and those given up in the last four days. Test events do not count."""
        real = (events.c.type != EventType.TEST.value) & (deliveries.c.last_outcome != ENDPOINT_DELETED)
        count = sa.select(sa.func.count()).select_from(deliveries.join(events)).where(real)
        with self._database.read() as connection:
            retrying = connection.execute(count.where(_FILTERS["retrying"])).scalar_one()
            recent = events.c.created_at > Now() - 4 * _DAY_S
            return retrying, connection.execute(count.where(_FILTERS["failed"], recent)).scalar_one()

    def redeliver(self, delivery_id: int) -> str:
        """Make a delivery due now, whatever its state. Returns its `webhook-id`, which stays the same."""
        with self._database.write() as connection:
            row = connection.execute(_DELIVERIES.where(deliveries.c.id == delivery_id)).first()
            if row is None:
                raise RequestError(Kind.NOT_FOUND, "No delivery has this id; list the deliveries to see theirs.")
            subscribed = connection.scalar(sa.select(sa.exists().where(endpoints.c.id == row.subscription)))
            if not subscribed and row.subscription != batch_subscription_id(row.public_id):
                raise RequestError(
                    Kind.CONFLICT, "This delivery's endpoint has been deleted, so it cannot be sent again."
                )
            timing = {"offered_at" if row.url.startswith(PULLED) else "due_at": Now()}
            due = deliveries.update().values(state=DeliveryState.WAITING.value, last_outcome=None, **timing)
            connection.execute(due.where(deliveries.c.id == delivery_id))
        return str(row.webhook_id)

    def send_test(self, endpoint_id: str, imitated: str = "test") -> str:
        """Queue a test event, and return the id of the hidden batch that it belongs to."""
        with self._database.write() as connection:
            endpoint = connection.execute(sa.select(endpoints).where(endpoints.c.id == endpoint_id)).one()
            batch = hidden_batch(connection, endpoint.account, "test", task=imitated)
            target = Target(endpoint.id, endpoint.url, endpoint.secret, endpoint.trusted)
            announce(connection, [NewEvent(batch, EventType.TEST)], only_to=target)
        return str(batch.public_id)


def _to_record(row: sa.Row[Any], made: list[AttemptRecord]) -> DeliveryRecord:
    return DeliveryRecord(
        id=row.id,
        webhook_id=row.webhook_id,
        event=row.type,
        batch=row.public_id,
        account=row.account,
        url=redact_url(row.url),
        state=row.state,
        created_at=row.created_at,
        due_at=row.due_at,
        last_outcome=row.last_outcome,
        attempts=made,
    )

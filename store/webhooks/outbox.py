"""Events, and one delivery of each to each of its receivers. Due times live here, never in the broker."""

import uuid
from typing import Any

import sqlalchemy as sa

from slackwater.core.addresses import parse_url
from slackwater.core.events import BUDGET_EVENTS, ENDPOINT_EVENTS, Event, EventType
from slackwater.store.codec import decode_budget_state, decode_failure
from slackwater.store.database import Database, Now, advisory_lock
from slackwater.store.tables import attempts, batches, deliveries, endpoints, events
from slackwater.store.types import Delivery, DeliveryAttempt, DeliveryLease, DeliveryState
from slackwater.store.webhooks.fairness import IS_DUE, choose_due

PULLED = "queue://"
EVENT_COLUMNS = (
    *(events.c[name] for name in ("type", "failure", "created_at")),
    *(batches.c[name] for name in ("account", "requested_model", "public_id", "task")),
    sa.case((events.c.type.in_([kind.value for kind in BUDGET_EVENTS]), batches.c.details)).label("budget"),
)
_ANY_DUE = sa.select(sa.func.min(deliveries.c.due_at) <= Now()).where(deliveries.c.due_at.is_not(None))


def pulled_url(queue: str) -> str:
    return f"{PULLED}{queue}"


def to_event(row: Any) -> Event:
    """The event in a row of `EVENT_COLUMNS`. A test event keeps the type that it imitates in its batch's `task`."""
    kind = EventType(row.task if row.type == EventType.TEST and row.task in ENDPOINT_EVENTS else row.type)
    failure = decode_failure(row.failure) if row.failure else None
    budget = decode_budget_state(row.budget)
    return Event(kind, row.account, row.requested_model, row.public_id, row.created_at, failure, budget)


def batch_subscription_id(batch_id: str) -> str:
    """The subscription id for deliveries to a submit's own `webhook_url`. An endpoint's deliveries use its id."""
    return uuid.UUID(batch_id).hex


def route_to(account: str, url: str) -> dict[str, Any]:
    """The column values that make a delivery due now at `url`, which is an HTTP address or a pull queue."""
    pulled = url.startswith(PULLED)
    place = url if pulled else "{0.host} {0.port}".format(parse_url(url))
    return {
        "state": DeliveryState.WAITING.value,
        "url": url,
        # With the account in it, one account's slow path on a shared host holds up no other account.
        "receiver": f"{account} {place}",
        "offered_at" if pulled else "due_at": Now(),
        "due_at" if pulled else "offered_at": None,
    }


class Outbox:
    """A delivery that is handed out or being sent falls due again if nothing more is heard of it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def hand_out(self, *, in_flight: int, per_receiver: int, valid_s: float) -> list[DeliveryLease]:
        """Leases on due deliveries, by `choose_due`, within both caps. With none to give, it writes nothing."""
        with self._database.read() as connection:
            if not connection.scalar(_ANY_DUE) or not choose_due(connection, in_flight, per_receiver):
                return []
        with self._database.write() as connection:
            advisory_lock(connection, "deliveries")
            chosen = choose_due(connection, in_flight, per_receiver)
            # A change to an endpoint locks its whole backlog, and no other account's deliveries may wait for that.
            unlocked = sa.select(deliveries.c.id).where(deliveries.c.id.in_(list(chosen)), IS_DUE)
            rows = connection.execute(
                deliveries.update()
                .where(deliveries.c.id.in_(connection.scalars(unlocked.with_for_update(skip_locked=True)).all()))
                .values(state=DeliveryState.HANDED_OUT.value, token=deliveries.c.token + 1, due_at=Now() + valid_s)
                .returning(deliveries.c.id, deliveries.c.token)
            ).all()
        return [DeliveryLease(row.id, row.token, chosen[row.id] == DeliveryState.HANDED_OUT) for row in sorted(rows)]

    def begin(self, lease: DeliveryLease, *, lease_s: float) -> DeliveryAttempt | None:
        """Use the lease up. None if it was used before or has been replaced, so a repeated task sends nothing."""
        with self._database.write() as connection:
            delivery = connection.execute(
                _update_leased(lease, DeliveryState.HANDED_OUT)
                .values(state=DeliveryState.SENDING.value, attempts=deliveries.c.attempts + 1, due_at=Now() + lease_s)
                .returning(deliveries)
            ).first()
            if delivery is None:
                return None
            connection.execute(attempts.insert().values(delivery=lease.delivery, token=lease.token, at=Now()))
            # An endpoint's secret may have been rotated since the event.
            old_secret = sa.case((endpoints.c.old_secret_until > Now(), endpoints.c.old_secret))
            current = sa.select(endpoints.c.secret, old_secret, endpoints.c.queue)
            found = connection.execute(current.where(endpoints.c.id == delivery.subscription)).first()
            *secrets, queue = found or (delivery.secret, None)
            row = connection.execute(
                sa.select(*EVENT_COLUMNS, Now().label("now"))
                .join_from(events, batches)
                .where(events.c.id == delivery.event)
            ).one()
        return DeliveryAttempt(
            webhook_id=delivery.webhook_id,
            number=delivery.attempts,
            age_s=row.now - row.created_at,
            event=to_event(row),
            subscription=delivery.subscription,
            url=delivery.url,
            secrets=tuple(filter(None, secrets)),
            trusted=delivery.trusted,
            is_test=row.type == EventType.TEST,
            to_queue=queue is not None,
        )

    def delivered(self, lease: DeliveryLease, outcome: str, excerpt: bytes = b"", seconds: float = 0.0) -> None:
        self._settle(lease, DeliveryState.DELIVERED, None, outcome, excerpt, seconds)

    def retry(
        self, lease: DeliveryLease, outcome: str, excerpt: bytes = b"", seconds: float = 0.0, *, after_s: float
    ) -> None:
        self._settle(lease, DeliveryState.WAITING, Now() + after_s, outcome, excerpt, seconds)

    def give_up(self, lease: DeliveryLease, outcome: str, excerpt: bytes = b"", seconds: float = 0.0) -> None:
        self._settle(lease, DeliveryState.FAILED, None, outcome, excerpt, seconds)

    def deliveries(self, account: str, batch_id: str) -> list[Delivery]:
        """What has become of a batch's webhooks, oldest first."""
        query = (
            sa.select(deliveries, events.c.type)
            .select_from(deliveries.join(events).join(batches))
            .where(batches.c.account == account, batches.c.public_id == batch_id)
            .order_by(deliveries.c.id)
        )
        with self._database.read() as connection:
            return [
                Delivery(
                    row.webhook_id,
                    EventType(row.type),
                    DeliveryState(row.state),
                    row.attempts,
                    row.due_at,
                    row.last_outcome,
                )
                for row in connection.execute(query)
            ]

    def _settle(
        self,
        lease: DeliveryLease,
        state: DeliveryState,
        due_at: sa.ColumnElement[float] | None,
        outcome: str,
        excerpt: bytes,
        seconds: float,
    ) -> None:
        """The receiver's response is stored with its attempt, even if the lease has been replaced meanwhile."""
        delivery = _update_leased(lease, DeliveryState.SENDING)
        attempt = attempts.update().where(attempts.c.delivery == lease.delivery, attempts.c.token == lease.token)
        with self._database.write() as connection:
            connection.execute(delivery.values(state=state.value, last_outcome=outcome, due_at=due_at))
            connection.execute(attempt.values(outcome=outcome, excerpt=excerpt, seconds=seconds))


def _update_leased(lease: DeliveryLease, state: DeliveryState) -> sa.Update:
    return deliveries.update().where(
        deliveries.c.id == lease.delivery, deliveries.c.token == lease.token, deliveries.c.state == state.value
    )

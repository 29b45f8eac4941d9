"""Cloudflare's event subscriptions. Each is an endpoint, and a queue's messages are its deliveries."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import Event, EventType
from slackwater.store.codec import decode_text, encode_text
from slackwater.store.database import Database, Now, advisory_lock
from slackwater.store.tables import batches, deliveries, endpoints, events
from slackwater.store.types import DeliveryState, Key, Subscription
from slackwater.store.webhooks.endpoints import check_endpoint_limit, lock_endpoints, pending_for, remove
from slackwater.store.webhooks.outbox import EVENT_COLUMNS, pulled_url, route_to, to_event

_LEASE = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})")


class Message(NamedTuple):
    id: str
    lease: str
    attempts: int
    event: Event
    subscription: str


class Subscriptions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, key: Key, wanted: Subscription) -> Subscription:
        """Create it or, if it has an id, replace it. The caller checks its `url` with the address guard."""
        values = {
            "name": encode_text(wanted.name),
            "event_types": [kind.value for kind in wanted.event_types],
            "model": wanted.model,
            "queue": wanted.queue,
            "disabled": not wanted.enabled,
            "url": wanted.url,
            "secret": wanted.token,
            "trusted": key.admin,
            "updated_at": Now(),
        }
        own_id = wanted.id or uuid.uuid4().hex
        with self._database.write() as connection:
            if wanted.id:
                lock_endpoints(connection, key.account)
                if _find(connection, key.account, own_id).url != wanted.url:  # The new token is not for the old host.
                    moved = route_to(key.account, wanted.url or pulled_url(wanted.queue))
                    moved |= {"trusted": key.admin, "token": deliveries.c.token + 1}
                    connection.execute(deliveries.update().where(pending_for(own_id)).values(moved))
                connection.execute(
                    endpoints.update().where(endpoints.c.id == own_id, _of_account(key.account)).values(values)
                )
            else:
                check_endpoint_limit(connection, key.account)
                connection.execute(
                    endpoints.insert().values(id=own_id, account=key.account, created_at=Now(), **values)
                )
            return _find(connection, key.account, own_id)

    def get(self, account: str, subscription_id: str) -> Subscription:
        with self._database.read() as connection:
            return _find(connection, account, subscription_id)

    def list(self, account: str) -> Sequence[Subscription]:
        query = sa.select(endpoints).where(_of_account(account)).order_by(endpoints.c.created_at, endpoints.c.id)
        with self._database.read() as connection:
            return [*map(_to_subscription, connection.execute(query))]

    def delete(self, account: str, subscription_id: str) -> Subscription:
        """Delete the subscription. The messages that it has put in a pull queue stay there."""
        with self._database.write() as connection:
            lock_endpoints(connection, account)
            remove(connection, (found := _find(connection, account, subscription_id)).id)
        return found

    def pull(self, account: str, queue: str, most: int, visibility_timeout_s: float) -> tuple[Sequence[Message], int]:
        """Lease up to `most` messages. Also returns how many in the queue are unacknowledged."""
        ready = sa.select(deliveries.c.id).where(_in_queue(account, queue), deliveries.c.offered_at <= Now())
        with self._database.read() as connection:
            backlog = connection.execute(sa.select(sa.func.count()).where(_in_queue(account, queue))).scalar_one()
            if connection.scalar(ready.limit(1)) is None:
                return [], backlog
        with self._database.write() as connection:
            advisory_lock(connection, f"queue {account} {queue}")
            chosen = deliveries.c.id.in_(connection.scalars(ready.order_by(deliveries.c.id).limit(most)).all())
            counts = {name: deliveries.c[name] + 1 for name in ("token", "attempts")}
            connection.execute(
                deliveries.update()
                .where(chosen, _in_queue(account, queue))
                .values(offered_at=Now() + visibility_timeout_s, **counts)
            )
            rows = connection.execute(
                sa.select(deliveries, *EVENT_COLUMNS)
                .select_from(deliveries.join(events).join(batches))
                .where(chosen)
                .order_by(deliveries.c.id)
            )
            return [
                Message(
                    row.webhook_id.removeprefix("msg_"),
                    f"{row.id}.{row.token}",
                    row.attempts,
                    to_event(row),
                    row.subscription,
                )
                for row in rows
            ], backlog

    def settle(self, account: str, queue: str, delays_s: Mapping[str, float | None]) -> set[str]:
        """Acknowledge each lease whose delay is None, even late, and retry the rest. Returns the leases accepted."""
        settled = set()
        with self._database.write() as connection:
            advisory_lock(connection, f"queue {account} {queue}")
            for lease, delay_s in delays_s.items():
                if not (parts := _LEASE.fullmatch(lease)):
                    continue
                update = deliveries.update().where(_in_queue(account, queue), deliveries.c.id == int(parts[1]))
                if delay_s is None:
                    update = update.values(
                        state=DeliveryState.DELIVERED.value, offered_at=None, last_outcome="acknowledged"
                    )
                else:
                    update = update.where(deliveries.c.token == int(parts[2])).values(offered_at=Now() + delay_s)
                if connection.execute(update).rowcount:
                    settled.add(lease)
        return settled


def _of_account(account: str) -> sa.ColumnElement[bool]:
    return (endpoints.c.account == account) & endpoints.c.queue.is_not(None)


def _in_queue(account: str, queue: str) -> sa.ColumnElement[bool]:
    return deliveries.c.offered_at.is_not(None) & (deliveries.c.receiver == f"{account} {pulled_url(queue)}")


def _find(connection: sa.Connection, account: str, subscription_id: str) -> Subscription:
    query = sa.select(endpoints).where(_of_account(account), endpoints.c.id == subscription_id)
    if re.fullmatch(r"[0-9a-f]{32}", subscription_id) and (row := connection.execute(query).first()):
        return _to_subscription(row)
    raise RequestError(Kind.NOT_FOUND, "No subscription has this id; list the subscriptions to see theirs.")


def _to_subscription(row: sa.Row[Any]) -> Subscription:
    what = decode_text(row.name), tuple(map(EventType, row.event_types)), row.model, row.queue, not row.disabled
    return Subscription(*what, row.url, row.secret, row.id, row.created_at, row.updated_at)

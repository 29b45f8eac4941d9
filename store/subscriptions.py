"""Cloudflare's event subscriptions. Each is an endpoint, and a queue's messages are its deliveries."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import Event, EventType
from slackwater.store.codec import decode_text, encode_text
from slackwater.store.database import Database, Now, serialize
from slackwater.store.endpoints import owed_to, remove, require_room
from slackwater.store.outbox import EVENT, pulled_url, route_to, to_event
from slackwater.store.tables import batches, deliveries, endpoints, events
from slackwater.store.types import DeliveryState, Key, Subscription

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
                serialize(connection, "deliveries")
                if _find(connection, key.account, own_id).url != wanted.url:  # The new token is not for the old host.
                    moved = route_to(key.account, wanted.url or pulled_url(wanted.queue))
                    moved |= {"trusted": key.admin, "token": deliveries.c.token + 1}
                    connection.execute(deliveries.update().where(owed_to(own_id)).values(moved))
                connection.execute(endpoints.update().where(endpoints.c.id == own_id, _of(key.account)).values(values))
            else:
                require_room(connection, key.account)
                connection.execute(
                    endpoints.insert().values(id=own_id, account=key.account, created_at=Now(), **values)
                )
            return _find(connection, key.account, own_id)

    def get(self, account: str, subscription_id: str) -> Subscription:
        with self._database.read() as connection:
            return _find(connection, account, subscription_id)

    def list(self, account: str) -> Sequence[Subscription]:
        query = sa.select(endpoints).where(_of(account)).order_by(endpoints.c.created_at, endpoints.c.id)
        with self._database.read() as connection:
            return [*map(_to_subscription, connection.execute(query))]

    def delete(self, account: str, subscription_id: str) -> Subscription:
        """What it has put in a queue that is pulled stays there."""
        with self._database.write() as connection:
            serialize(connection, "deliveries")
            remove(connection, (found := _find(connection, account, subscription_id)).id)
        return found

    def pull(self, account: str, queue: str, most: int, hidden_s: float) -> tuple[Sequence[Message], int]:
        """Some messages, which nobody else gets for `hidden_s`, and how many are unacknowledged in all."""
        ready = sa.select(deliveries.c.id).where(_in(account, queue), deliveries.c.offered_at <= Now())
        with self._database.read() as connection:
            backlog = connection.execute(sa.select(sa.func.count()).where(_in(account, queue))).scalar_one()
            if connection.scalar(ready.limit(1)) is None:
                return [], backlog
        with self._database.write() as connection:
            serialize(connection, f"queue {account} {queue}")
            chosen = deliveries.c.id.in_(connection.scalars(ready.order_by(deliveries.c.id).limit(most)).all())
            counts = {name: deliveries.c[name] + 1 for name in ("token", "attempts")}
            connection.execute(
                deliveries.update().where(chosen, _in(account, queue)).values(offered_at=Now() + hidden_s, **counts)
            )
            rows = connection.execute(
                sa.select(deliveries, *EVENT)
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
        """By lease: None acknowledges, even late, and a delay offers the message again. Returns those that counted."""
        settled = set()
        with self._database.write() as connection:
            serialize(connection, f"queue {account} {queue}")
            for lease, delay_s in delays_s.items():
                if not (parts := _LEASE.fullmatch(lease)):
                    continue
                update = deliveries.update().where(_in(account, queue), deliveries.c.id == int(parts[1]))
                if delay_s is None:
                    update = update.values(
                        state=DeliveryState.DELIVERED.value, offered_at=None, last_outcome="acknowledged"
                    )
                else:
                    update = update.where(deliveries.c.token == int(parts[2])).values(offered_at=Now() + delay_s)
                if connection.execute(update).rowcount:
                    settled.add(lease)
        return settled


def _of(account: str) -> sa.ColumnElement[bool]:
    return (endpoints.c.account == account) & endpoints.c.queue.is_not(None)


def _in(account: str, queue: str) -> sa.ColumnElement[bool]:
    return deliveries.c.offered_at.is_not(None) & (deliveries.c.receiver == f"{account} {pulled_url(queue)}")


def _find(connection: sa.Connection, account: str, subscription_id: str) -> Subscription:
    query = sa.select(endpoints).where(_of(account), endpoints.c.id == subscription_id)
    if re.fullmatch(r"[0-9a-f]{32}", subscription_id) and (row := connection.execute(query).first()):
        return _to_subscription(row)
    raise RequestError(Kind.NOT_FOUND, "No subscription has this id; list the subscriptions to see theirs.")


def _to_subscription(row: sa.Row[Any]) -> Subscription:
    what = decode_text(row.name), tuple(map(EventType, row.event_types)), row.model, row.queue, not row.disabled
    return Subscription(*what, row.url, row.secret, row.id, row.created_at, row.updated_at)

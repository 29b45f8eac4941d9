"""Writes batches' events and their deliveries, many in each statement, in the transaction that makes them true."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.events import EventType
from slackwater.store.accounts.keys import default_webhook_secret
from slackwater.store.bulk import InIds, pack_ids
from slackwater.store.codec import encode_outcome
from slackwater.store.database import Now, insert_columns
from slackwater.store.tables import ABANDONED, batches, deliveries, endpoints, events
from slackwater.store.webhooks.outbox import batch_subscription_id, pulled_url, route_to

_HIDDEN_KEPT_S = 86400
_NOW = sa.select(Now())
_ENDPOINTS = sa.select(endpoints).where(endpoints.c.account.in_(sa.bindparam("accounts", expanding=True)))
_WRITTEN = sa.select(events.c.batch, events.c.type, events.c.id).where(InIds(events.c.batch))


class NewEvent(NamedTuple):
    """A batch has at most one event of each type."""

    batch: sa.Row[Any]
    type: EventType
    failure: Failure | None = None


class Target(NamedTuple):
    subscription: str
    url: str
    secret: str
    trusted: bool


def hidden_batch(connection: sa.Connection, account: str, name: str, **columns: Any) -> sa.Row[Any]:
    """Events belong to batches, so one that is about no batch gets an empty, hidden one that is purged in a day."""
    names = dict.fromkeys(("key_id", "model", "requested_model", "task"), name) | columns
    empty = batches.insert().values(
        **names,
        public_id=str(uuid.uuid4()),
        account=account,
        trusted=False,
        state=ABANDONED,
        created_at=Now(),
        staged_at=Now() + _HIDDEN_KEPT_S,
    )
    return connection.execute(empty.returning(batches)).one()


def announce(connection: sa.Connection, new: Sequence[NewEvent], only_to: Target | None = None) -> None:
    now = connection.execute(_NOW).scalar_one()
    columns = {
        "batch": [event.batch.id for event in new],
        "type": [event.type.value for event in new],
        "failure": [encode_outcome(event.failure)[1] if event.failure else None for event in new],
        "created_at": [now] * len(new),
    }
    insert_columns(connection, events, columns)
    addressed = [(event, only_to) for event in new] if only_to else _address(connection, new)
    if not addressed:
        return
    written = connection.execute(_WRITTEN, pack_ids({event.batch.id for event, _ in addressed})).all()
    ids = {(batch, kind): event for batch, kind, event in written}
    route = cache(route_to)
    rows: dict[str, list[Any]] = defaultdict(list)
    for event, target in addressed:
        own = {"webhook_id": "msg_" + uuid.uuid4().hex, "event": ids[event.batch.id, event.type.value]}
        for name, value in (own | target._asdict() | route(event.batch.account, target.url)).items():
            rows[name].append(now if isinstance(value, Now) else value)
    insert_columns(connection, deliveries, rows)


def _address(connection: sa.Connection, new: Sequence[NewEvent]) -> list[tuple[NewEvent, Target]]:
    """Each event with each of its receivers: the account's endpoints that want it, and its submit's own webhook."""
    of_account: dict[str, list[sa.Row[Any]]] = defaultdict(list)
    for endpoint in connection.execute(_ENDPOINTS, {"accounts": list({event.batch.account for event in new})}):
        if not endpoint.disabled:
            of_account[endpoint.account].append(endpoint)
    default_secret = cache(partial(default_webhook_secret, connection))
    addressed = []
    for event in new:
        batch = event.batch
        for each in of_account[batch.account]:
            if event.type in each.event_types and each.model in (None, batch.model, batch.requested_model):
                addressed.append(
                    (event, Target(each.id, each.url or pulled_url(each.queue), each.secret, each.trusted))
                )
        if batch.webhook_url is not None:
            secret = batch.webhook_secret or default_secret(batch.account)
            target = Target(batch_subscription_id(batch.public_id), batch.webhook_url, secret, batch.trusted)
            addressed.append((event, target))
    return addressed

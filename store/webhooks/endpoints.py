"""An account's standing webhook receivers."""

import base64
import re
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from slackwater.core.addresses import parse_url
from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import BATCH_EVENTS, ENDPOINT_EVENTS, EventType
from slackwater.store.accounts.keys import new_webhook_secret
from slackwater.store.codec import decode_text, encode_text
from slackwater.store.database import Database, Now, advisory_lock
from slackwater.store.tables import deliveries, endpoints
from slackwater.store.types import DeliveryState, Endpoint, Key

# Each event writes one row per endpoint inside the transaction that ends a batch.
MAX_ENDPOINTS = 32
OLD_SECRET_S = 24 * 3600
ENDPOINT_DELETED = "endpoint deleted"


def check_webhook_secret(secret: str, param: str = "webhook_secret") -> None:
    """Refuse a secret that a Standard Webhooks library could not verify with."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        size = len(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
    except ValueError:
        size = 0
    if not 16 <= size <= 64:
        message = f"`{param}` must be whsec_ followed by 16 to 64 bytes in base64, as from `openssl rand -base64 32`."
        raise RequestError(Kind.INVALID_REQUEST, message, param)


class Endpoints:
    """Calls that take an endpoint's id raise `RequestError` with `Kind.NOT_FOUND` if the account has no such one.

    An account of None is the operator, who sees every account's.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, key: Key, url: str, *, name: str = "", event_types: Iterable[str] = BATCH_EVENTS) -> Endpoint:
        """The endpoint gets a signing secret of its own. The caller checks `url` with the address guard."""
        parse_url(url, "url")
        types = _checked(event_types)
        with self._database.write() as connection:
            check_endpoint_limit(connection, key.account)
            insert = endpoints.insert().values(
                id=uuid.uuid4().hex,
                account=key.account,
                name=encode_text(name),
                url=url,
                secret=new_webhook_secret(),
                event_types=types,
                trusted=key.admin,
                created_at=Now(),
            )
            return _to_endpoint(connection.execute(insert.returning(endpoints)).one())

    def get(self, account: str | None, endpoint_id: str) -> Endpoint:
        with self._database.read() as connection:
            return _find(connection, account, endpoint_id)

    def list(self, account: str | None) -> Sequence[Endpoint]:
        query = _visible(account)
        with self._database.read() as connection:
            return [*map(_to_endpoint, connection.execute(query.order_by(endpoints.c.created_at, endpoints.c.id)))]

    def update(
        self, key: Key, endpoint_id: str, *, name: str | None, url: str | None, event_types: Iterable[str] | None
    ) -> Endpoint:
        """None leaves a field as it is. Events that are still being tried follow a new `url`."""
        target: dict[str, Any] = {} if url is None else {"url": url, "trusted": key.admin}
        changes = target | ({} if name is None else {"name": encode_text(name)})
        changes |= {} if event_types is None else {"event_types": _checked(event_types)}
        with self._database.write() as connection:
            found = _find(connection, key.account, endpoint_id)
            connection.execute(endpoints.update().where(endpoints.c.id == found.id).values(updated_at=Now(), **changes))
            if target:
                outdated = (deliveries.c.url != url) | (deliveries.c.trusted != key.admin)
                connection.execute(deliveries.update().where(pending_for(found.id), outdated).values(target))
            return _find(connection, key.account, endpoint_id)

    def rotate_secret(self, account: str | None, endpoint_id: str, *, keep_old: bool) -> Endpoint:
        """With `keep_old`, both secrets sign for a day, so the receiver can change over and lose no event."""
        rotate = endpoints.update().values(
            secret=new_webhook_secret(),
            old_secret=endpoints.c.secret if keep_old else None,
            old_secret_until=Now() + OLD_SECRET_S if keep_old else None,
        )
        with self._database.write() as connection:
            found = _find(connection, account, endpoint_id)
            connection.execute(rotate.where(endpoints.c.id == found.id))
            return _find(connection, account, endpoint_id)

    def delete(self, account: str | None, endpoint_id: str) -> None:
        """Delete the endpoint, and give up its undelivered events."""
        with self._database.write() as connection:
            _find(connection, account, endpoint_id)
            remove(connection, endpoint_id)


def lock_endpoints(connection: sa.Connection, account: str) -> None:
    advisory_lock(connection, f"endpoints {account}")


def check_endpoint_limit(connection: sa.Connection, account: str) -> None:
    lock_endpoints(connection, account)
    if (
        connection.execute(sa.select(sa.func.count()).where(endpoints.c.account == account)).scalar_one()
        >= MAX_ENDPOINTS
    ):
        message = f"An account can have {MAX_ENDPOINTS} webhook endpoints and subscriptions; delete one first."
        raise RequestError(Kind.INVALID_REQUEST, message)


def remove(connection: sa.Connection, endpoint_id: str) -> None:
    connection.execute(endpoints.delete().where(endpoints.c.id == endpoint_id))
    given_up = {"state": DeliveryState.FAILED.value, "due_at": None, "last_outcome": ENDPOINT_DELETED}
    connection.execute(deliveries.update().where(pending_for(endpoint_id)).values(given_up))


def pending_for(endpoint_id: str) -> sa.ColumnElement[bool]:
    return deliveries.c.due_at.is_not(None) & (deliveries.c.subscription == endpoint_id)


def _checked(event_types: Iterable[str]) -> list[str]:
    types = list(dict.fromkeys(map(str, event_types)))
    if not types or not set(types) <= set(ENDPOINT_EVENTS):
        message = f"`event_types` must list one or more of {', '.join(ENDPOINT_EVENTS)}."
        raise RequestError(Kind.INVALID_REQUEST, message, "event_types")
    return types


def _visible(account: str | None) -> sa.Select[Any]:
    query = sa.select(endpoints).where(endpoints.c.queue.is_(None))
    return query if account is None else query.where(endpoints.c.account == account)


def _find(connection: sa.Connection, account: str | None, endpoint_id: str) -> Endpoint:
    # The id comes from a client, and the drivers refuse some strings.
    if re.fullmatch(r"[0-9a-f]{32}", endpoint_id):
        query = _visible(account).where(endpoints.c.id == endpoint_id)
        if row := connection.execute(query).first():
            return _to_endpoint(row)
    raise RequestError(Kind.NOT_FOUND, "No webhook endpoint has this id; list the endpoints to see theirs.")


def _to_endpoint(row: sa.Row[Any]) -> Endpoint:
    types = tuple(map(EventType, row.event_types))
    return Endpoint(
        row.id, decode_text(row.name), row.url, row.secret, types, row.created_at, row.account, row.updated_at
    )

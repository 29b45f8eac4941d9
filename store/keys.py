"""Accounts, their bearer keys, and the secrets that the store keeps for them and for our own processes."""

import base64
import hashlib
import secrets
import uuid
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import StartupError
from slackwater.store.codec import encode_text
from slackwater.store.database import Database, Now, upsert
from slackwater.store.tables import accounts, api_keys, internal_secrets
from slackwater.store.types import Key

ADMIN_ACCOUNT = "admin"
_ADMIN_KEY_ID = "key_admin"


def new_key_secret() -> str:
    return "sw-" + secrets.token_hex(24)


def new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def authenticate(self, secret: str) -> Key | None:
        with self._database.read() as connection:
            row = connection.execute(sa.select(api_keys).where(api_keys.c.digest == key_digest(secret))).first()
        return _to_key(row) if row else None

    def by_digest(self) -> dict[bytes, Key]:
        """Every key, under the `key_digest` of its secret."""
        with self._database.read() as connection:
            return {row.digest: _to_key(row) for row in connection.execute(sa.select(api_keys))}

    def set_admin(self, secret: str) -> Key:
        """Make this the admin key. The one before it stops working; its account and batches carry over."""
        digest = key_digest(secret)
        with self._database.write() as connection:
            if connection.scalar(sa.select(api_keys.c.id).where(api_keys.c.digest == digest, ~api_keys.c.admin)):
                raise StartupError("The admin key is already an ordinary account's key; choose another.")
            account = _ensure_account(connection, ADMIN_ACCOUNT)
            connection.execute(
                upsert(connection, api_keys)
                .values(id=_ADMIN_KEY_ID, account=account, digest=digest, admin=True, created_at=Now())
                .on_conflict_do_update(index_elements=["id"], set_={"digest": digest})
            )
        return Key(_ADMIN_KEY_ID, account, admin=True)

    def set_first_admin(self, secret: str) -> bool:
        """Make this the admin key, unless there is one already."""
        with self._database.write() as connection:
            account = _ensure_account(connection, ADMIN_ACCOUNT)
            values = {"id": _ADMIN_KEY_ID, "account": account, "digest": key_digest(secret), "admin": True}
            insert = upsert(connection, api_keys).values(**values, created_at=Now()).on_conflict_do_nothing()
            return connection.scalar(insert.returning(api_keys.c.id)) is not None

    def create(
        self, account_name: str, requests_per_minute: int | None = None, tokens_per_minute: int | None = None
    ) -> tuple[Key, str]:
        """A new key and its secret, which cannot be read again. The account is made if it is new."""
        key_id, secret = "key_" + secrets.token_hex(12), new_key_secret()
        limits = {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
        with self._database.write() as connection:
            account = _ensure_account(connection, account_name)
            values = {"id": key_id, "account": account, "digest": key_digest(secret), "admin": False, **limits}
            row = connection.execute(api_keys.insert().values(**values, created_at=Now()).returning(api_keys)).one()
        return _to_key(row), secret

    def webhook_secret(self, account: str) -> str:
        """What signs the deliveries of a submit that gave a `webhook_url` and no secret."""
        with self._database.read() as connection:
            return default_webhook_secret(connection, account)

    def internal_token(self) -> str:
        """What the gateway shows to workers. The first call ever makes it."""
        with self._database.write() as connection:
            connection.execute(
                upsert(connection, internal_secrets)
                .values(name="worker_token", value=secrets.token_hex(32))
                .on_conflict_do_nothing()
            )
            query = sa.select(internal_secrets.c.value).where(internal_secrets.c.name == "worker_token")
            return str(connection.execute(query).scalar_one())


def default_webhook_secret(connection: sa.Connection, account: str) -> str:
    return str(connection.execute(sa.select(accounts.c.webhook_secret).where(accounts.c.id == account)).scalar_one())


def key_digest(secret: str) -> bytes:
    # Keys are long and random, so a slow hash would add latency and no safety.
    return hashlib.sha256(encode_text(secret)).digest()


def _to_key(row: sa.Row[Any]) -> Key:
    return Key(row.id, row.account, row.admin, row.requests_per_minute, row.tokens_per_minute)


def _ensure_account(connection: sa.Connection, name: str) -> str:
    connection.execute(
        upsert(connection, accounts)
        .values(id=uuid.uuid4().hex, name=name, webhook_secret=new_webhook_secret(), created_at=Now())
        .on_conflict_do_nothing()
    )
    return str(connection.execute(sa.select(accounts.c.id).where(accounts.c.name == name)).scalar_one())

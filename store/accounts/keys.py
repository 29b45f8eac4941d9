"""Accounts, their bearer keys, and the secrets that the store keeps for them and for our own processes."""

import base64
import hashlib
import secrets
import uuid
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError, StartupError
from slackwater.core.requests import Tier
from slackwater.store.accounts.budgets import MONTHLY_BUDGET_SPENT, TOKEN_BUDGET_SPENT
from slackwater.store.codec import encode_text
from slackwater.store.database import Database, Now, upsert
from slackwater.store.tables import accounts, api_keys, internal_secrets
from slackwater.store.types import Key

ADMIN_ACCOUNT = "admin"
_ADMIN_KEY_ID = "key_admin"

_OVER_MONTHLY_BUDGET = api_keys.c.account.in_(sa.select(accounts.c.id).where(MONTHLY_BUDGET_SPENT))
_KEYS = sa.select(
    api_keys, TOKEN_BUDGET_SPENT.label("budget_spent"), _OVER_MONTHLY_BUDGET.label("monthly_budget_spent")
)
_USABLE = _KEYS.where(api_keys.c.revoked_at.is_(None))


def new_key_secret() -> str:
    return "sw-" + secrets.token_hex(24)


def new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def authenticate(self, secret: str) -> Key | None:
        with self._database.read() as connection:
            row = connection.execute(_USABLE.where(api_keys.c.digest == key_digest(secret))).first()
        return _to_key(row) if row else None

    def get(self, key_id: str) -> Key:
        """Revoked keys are returned too, because the batches that they submitted still run."""
        with self._database.read() as connection:
            return _to_key(connection.execute(_KEYS.where(api_keys.c.id == key_id)).one())

    def by_digest(self) -> dict[bytes, Key]:
        """Every key that is not revoked, under the `key_digest` of its secret."""
        with self._database.read() as connection:
            return {row.digest: _to_key(row) for row in connection.execute(_USABLE)}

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

    def create(self, account_name: str, **rules: Any) -> tuple[Key, str]:
        """A new key and its secret, which cannot be read again. The account is made if it is new.

        `rules` are columns of `api_keys`, such as `name` and `token_budget`.
        """
        key_id, secret = "key_" + secrets.token_hex(12), new_key_secret()
        with self._database.write() as connection:
            account = _ensure_account(connection, account_name)
            values = {"id": key_id, "account": account, "digest": key_digest(secret), "hint": secret[-4:], **rules}
            connection.execute(api_keys.insert().values(**values, admin=False, created_at=Now()))
            return _to_key(connection.execute(_USABLE.where(api_keys.c.id == key_id)).one()), secret

    def webhook_secret(self, account: str) -> str:
        """The secret that signs the deliveries of a submit that gave a `webhook_url` and no secret."""
        with self._database.read() as connection:
            return default_webhook_secret(connection, account)

    def internal_token(self) -> str:
        """The bearer token with which the gateway calls workers. The first call creates it."""
        with self._database.write() as connection:
            connection.execute(
                upsert(connection, internal_secrets)
                .values(name="worker_token", value=secrets.token_hex(32))
                .on_conflict_do_nothing()
            )
            query = sa.select(internal_secrets.c.value).where(internal_secrets.c.name == "worker_token")
            return str(connection.execute(query).scalar_one())


def require_budget(key: Key) -> None:
    """For a request that someone waits for. A submit past the monthly budget is accepted, and waits."""
    require_token_budget(key)
    if key.monthly_budget_spent:
        fix = "ask the operator to raise it, or queue the request to run next month"
        raise RequestError(Kind.OVER_QUOTA, f"This account has spent its monthly budget; {fix}.")


def require_token_budget(key: Key) -> None:
    if key.budget_spent:
        raise RequestError(Kind.OVER_QUOTA, "This key has spent its token budget; ask the operator to raise it.")


def default_webhook_secret(connection: sa.Connection, account: str) -> str:
    return str(connection.execute(sa.select(accounts.c.webhook_secret).where(accounts.c.id == account)).scalar_one())


def key_digest(secret: str) -> bytes:
    # Keys are long and random, so a slow hash would add latency and no safety.
    return hashlib.sha256(encode_text(secret)).digest()


def _to_key(row: sa.Row[Any]) -> Key:
    return Key(
        id=row.id,
        account=row.account,
        admin=row.admin,
        requests_per_minute=row.requests_per_minute,
        tokens_per_minute=row.tokens_per_minute,
        expires_at=row.expires_at,
        models=None if row.models is None else tuple(row.models),
        max_queued_items=row.max_queued_items,
        tier=row.tier and Tier(row.tier),
        budget_spent=bool(row.budget_spent),
        monthly_budget_spent=bool(row.monthly_budget_spent),
    )


def _ensure_account(connection: sa.Connection, name: str) -> str:
    connection.execute(
        upsert(connection, accounts)
        .values(id=uuid.uuid4().hex, name=name, webhook_secret=new_webhook_secret(), created_at=Now())
        .on_conflict_do_nothing()
    )
    return str(connection.execute(sa.select(accounts.c.id).where(accounts.c.name == name)).scalar_one())

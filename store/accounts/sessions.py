"""Logins to the dashboard. Like keys, their secrets are stored only as hashes."""

import secrets

import sqlalchemy as sa

from slackwater.store.accounts.keys import key_digest
from slackwater.store.database import Database, Now
from slackwater.store.tables import api_keys, sessions
from slackwater.store.types import Key

SESSION_S = 12 * 3600


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, admin: Key) -> str:
        token = secrets.token_urlsafe(32)
        of_key = sa.select(api_keys.c.digest).where(api_keys.c.id == admin.id).scalar_subquery()
        with self._database.write() as connection:
            connection.execute(sessions.delete().where(sessions.c.expires_at < Now()))
            row = sessions.insert().values(digest=key_digest(token), key_digest=of_key, expires_at=Now() + SESSION_S)
            connection.execute(row)
        return token

    def admin(self, token: str) -> Key | None:
        """The admin key that opened the session. None once the session has expired or that key was replaced."""
        query = (
            sa.select(api_keys.c.id, api_keys.c.account, api_keys.c.admin)
            .join_from(sessions, api_keys, sessions.c.key_digest == api_keys.c.digest)
            .where(sessions.c.digest == key_digest(token), sessions.c.expires_at > Now())
        )
        with self._database.read() as connection:
            return Key(*row) if (row := connection.execute(query).first()) else None

    def close(self, token: str) -> None:
        with self._database.write() as connection:
            connection.execute(sessions.delete().where(sessions.c.digest == key_digest(token)))

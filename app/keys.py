"""Bearer keys. The gateway caches them all, so a request with a valid key does not depend on the store."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from slackwater.core.errors import Kind, RateLimited, RequestError
from slackwater.store import Store
from slackwater.store.accounts.audit import describe_new_key
from slackwater.store.accounts.keys import key_digest
from slackwater.store.types import Key

_REST_PER_READ = 9
_REMEMBER_REFUSAL_S = 2.0
"""Not for the whole wait, which a refund of tokens can cut short."""


class _Refusal(NamedTuple):
    key: Key
    until: float
    message: str
    retry_after_s: int


class KeyCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys: dict[bytes, Key] = {}
        self._next_read: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()
        self._rest_until = 0.0
        self._rate_limited: dict[str, _Refusal] = {}

    async def authenticate(self, authorization: str) -> Key:
        scheme, _, secret = authorization.partition(" ")
        secret = secret.strip()
        if scheme.lower() != "bearer" or not secret:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: send your key as `Authorization: Bearer KEY`.")
        return await self.key_of(secret)

    async def key_of(self, secret: str) -> Key:
        digest = key_digest(secret)
        if digest not in self._keys:
            await self.refresh()
        if (key := self._keys.get(digest)) is None:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: this key is not known, or has been revoked.")
        if key.expires_at is not None and key.expires_at <= time.time():
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: this key has expired; ask for a new one.")
        return key

    async def refresh(self) -> None:
        """Callers share the next read of the store, so any number of unknown keys cost a tenth of one thread."""
        if self._next_read is None:
            self._next_read = asyncio.create_task(self._read())
        await asyncio.shield(self._next_read)

    async def _read(self) -> None:
        async with self._reading:
            await asyncio.sleep(self._rest_until - time.monotonic())
            self._next_read = None
            self._keys, worked_s = await asyncio.to_thread(self._timed_read)
            self._rest_until = time.monotonic() + _REST_PER_READ * worked_s

    def _timed_read(self) -> tuple[dict[bytes, Key], float]:
        began_s = time.thread_time()
        return self._store.keys.by_digest(), time.thread_time() - began_s

    def note_rate_limited(self, key: Key, error: RateLimited) -> None:
        now = time.monotonic()
        if (last := self._rate_limited.get(key.id)) is None or last.until <= now:
            # `retry_after_s` is rounded up, and the key may well be admitted in its last second.
            until = now + min(error.retry_after_s - 1, _REMEMBER_REFUSAL_S)
            self._rate_limited[key.id] = _Refusal(key, until, error.failure.message, error.retry_after_s)

    def refuse_if_rate_limited(self, key: Key) -> None:
        """Repeat the key's last 429, if that was a moment ago and its limits have not changed."""
        if (last := self._rate_limited.get(key.id)) and last.key == key and time.monotonic() < last.until:
            raise RateLimited(last.message, last.retry_after_s)


def issue_key(store: Store, fields: Mapping[str, Any], source: str) -> tuple[Key, str]:
    """Create a key from the fields of a `NewKey`, record that in the audit log, and return the key with its secret."""
    rules = dict(fields)
    account = rules.pop("account")
    key, secret = store.keys.create(account, **rules)
    store.audit.record(source, describe_new_key(key.id, account, rules))
    return key, secret


def require_admin(key: Key) -> None:
    if not key.admin:
        raise RequestError(Kind.FORBIDDEN, "This route is for operators; call it with the admin key.")

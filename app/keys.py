"""Bearer keys, remembered so that a request with a known key never waits for the database."""

import asyncio
import time

from slackwater.core.errors import Kind, RequestError
from slackwater.store import Store
from slackwater.store.types import Key

_FORGET_AFTER_S = 600.0


class KeyCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys: dict[str, Key] = {}
        self._used_at: dict[str, float] = {}

    async def authenticate(self, authorization: str) -> Key:
        scheme, _, secret = authorization.partition(" ")
        secret = secret.strip()
        if scheme.lower() != "bearer" or not secret:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: send your key as `Authorization: Bearer KEY`.")
        key = self._keys.get(secret) or await asyncio.to_thread(self._store.keys.authenticate, secret)
        if key is None:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: this key is not known; check it for typos.")
        self._keys[secret], self._used_at[secret] = key, time.monotonic()
        return key

    async def refresh(self) -> None:
        """Forget the keys that no longer work, and those that nobody uses."""
        for secret in list(self._keys):
            unused = time.monotonic() - self._used_at[secret] > _FORGET_AFTER_S
            if unused or await asyncio.to_thread(self._store.keys.authenticate, secret) is None:
                del self._keys[secret], self._used_at[secret]

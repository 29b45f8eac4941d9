"""Bearer keys. The gateway holds them all, so a request with a valid one neither waits for the store nor needs it."""

import asyncio
import time

from slackwater.core.errors import Kind, RequestError
from slackwater.store import Store
from slackwater.store.keys import key_digest
from slackwater.store.types import Key


class KeyCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys: dict[bytes, Key] = {}

    async def authenticate(self, authorization: str) -> Key:
        scheme, _, secret = authorization.partition(" ")
        secret = secret.strip()
        if scheme.lower() != "bearer" or not secret:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: send your key as `Authorization: Bearer KEY`.")
        digest = key_digest(secret)
        key = self._keys.get(digest) or await asyncio.to_thread(self._store.keys.authenticate, secret)
        if key is None:
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: this key is not known, or has been revoked.")
        self._keys[digest] = key
        if key.expires_at is not None and key.expires_at <= time.time():
            raise RequestError(Kind.UNAUTHORIZED, "Authentication error: this key has expired; ask for a new one.")
        return key

    async def refresh(self) -> None:
        self._keys = await asyncio.to_thread(self._store.keys.by_digest)


def require_admin(key: Key) -> None:
    if not key.admin:
        raise RequestError(Kind.FORBIDDEN, "This route is for operators; call it with the admin key.")

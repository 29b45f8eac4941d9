"""Bearer keys. The gateway caches them all, so a request with a valid key does not depend on the store."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from slackwater.core.errors import Kind, RequestError
from slackwater.store import Store
from slackwater.store.accounts.keys import key_digest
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


def issue_key(store: Store, fields: Mapping[str, Any], source: str) -> tuple[Key, str]:
    """Create a key from the fields of a `NewKey`, record that in the audit log, and return the key with its secret."""
    rules = dict(fields)
    account = rules.pop("account")
    key, secret = store.keys.create(account, **rules)
    store.audit.record(source, f"Created the key {key.id} for {account}: {json.dumps(rules)}")
    return key, secret


def require_admin(key: Key) -> None:
    if not key.admin:
        raise RequestError(Kind.FORBIDDEN, "This route is for operators; call it with the admin key.")

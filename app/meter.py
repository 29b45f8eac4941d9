"""Sync usage, summed in memory and written in the background."""

import asyncio

from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import Key, UsageRecord


class Meter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sums: dict[tuple[Key, str], UsageRecord] = {}

    def count(self, key: Key, model: str, usage: Usage, requests: int = 1) -> None:
        if earlier := self._sums.get((key, model)):
            usage, requests = usage + earlier.usage, requests + earlier.requests
        self._sums[key, model] = UsageRecord(key, model, Tier.SYNC, usage, requests)

    async def flush(self) -> None:
        """What the store cannot take now waits for the next flush."""
        if not self._sums:
            return
        records, self._sums = list(self._sums.values()), {}
        try:
            await asyncio.to_thread(self._store.usage.add, records)
        except StoreUnavailable:
            for record in records:
                self.count(record.key, record.model, record.usage, record.requests)

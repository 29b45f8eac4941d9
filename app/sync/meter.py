"""Sync and flex usage, summed in memory and written in the background."""

import asyncio
from dataclasses import replace

from slackwater.core.requests import Tier
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import UsageRecord


class UsageMeter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sums: dict[tuple[str, str, Tier, bool], UsageRecord] = {}
        """Unpriced requests are summed apart, because usage reports how many there were."""

    def count(self, record: UsageRecord) -> None:
        which = record.key.id, record.model, record.tier, record.nanodollars is None
        if earlier := self._sums.get(which):
            usage, requests = record.usage + earlier.usage, record.requests + earlier.requests
            cost = None if record.nanodollars is None else record.nanodollars + (earlier.nanodollars or 0)
            record = replace(record, usage=usage, requests=requests, nanodollars=cost)
        self._sums[which] = record

    async def flush(self) -> None:
        """If the store is down, the records are kept for the next flush."""
        if not self._sums:
            return
        records, self._sums = list(self._sums.values()), {}
        try:
            await asyncio.to_thread(self._store.usage.add, records)
        except StoreUnavailable:
            for record in records:
                self.count(record)

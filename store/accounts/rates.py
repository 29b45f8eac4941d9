"""Token buckets that every gateway shares through Redis. Without Redis, or while it is down, each keeps its own.

A bucket holds a minute's allowance and refills evenly. Its whole state is its *debt*: the seconds until it is full.
"""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from slackwater.store.queue.doorbell import RECONNECT_S, REDIS_TIMEOUTS
from slackwater.store.redis_url import RedisAddress

log = logging.getLogger(__name__)

WINDOW_S = 60.0

# `TokenBuckets._take_locally`, on Redis's clock. Lua's numbers would come back as integers, so the waits are text.
_TAKE = """
local clock = redis.call('TIME')
local now, debts, waits, refused = clock[1] + clock[2] / 1e6, {}, {}, false
for i, key in ipairs(KEYS) do
    debts[i] = math.max((redis.call('GET', key) or 0) - now, 0)
    local wait = math.max(debts[i] - ARGV[2 * i], 0)
    waits[i], refused = tostring(wait), refused or wait > 0
end
for i, key in ipairs(refused and {} or KEYS) do
    local debt = math.max(debts[i] + ARGV[2 * i - 1], 0)
    redis.call('SET', key, string.format('%.6f', now + debt), 'EX', math.ceil(debt) + 1)
end
return waits
"""


class Charge(NamedTuple):
    """An amount to take from one bucket."""

    bucket: str
    per_minute: int
    amount: int
    """A negative amount is a refund."""
    even_if_empty: bool = False

    @property
    def cost_s(self) -> float:
        return self.amount * WINDOW_S / self.per_minute

    @property
    def max_debt_s(self) -> float:
        """A charge is allowed if the bucket holds one unit. A larger charge overdraws it, and later ones wait."""
        return 1e15 if self.even_if_empty else WINDOW_S - WINDOW_S / self.per_minute + 1e-3


class TokenBuckets:
    def __init__(self, redis_url: str | None) -> None:
        self._redis: redis.Redis | None = None
        if redis_url:
            self._redis = RedisAddress.parse(redis_url).async_client(retry=Retry(NoBackoff(), 1), **REDIS_TIMEOUTS)
            self._script = self._redis.register_script(_TAKE)
        self._local_until = 0.0
        self._full_at: dict[str, float] = {}

    async def take(self, charges: Sequence[Charge]) -> list[float]:
        """Apply all the charges or none. Returns the seconds that each would have to wait: all 0 if they applied."""
        if self._redis is not None and time.monotonic() >= self._local_until:
            keys = [f"slackwater:rate:{charge.bucket}" for charge in charges]
            arguments = [seconds for charge in charges for seconds in (charge.cost_s, charge.max_debt_s)]
            try:
                return list(map(float, await self._script(keys, arguments)))
            except redis.RedisError as error:
                log.warning("Redis is unavailable, so this gateway counts rate limits alone: %s", error)
                self._local_until = time.monotonic() + RECONNECT_S
        return self._take_locally(charges)

    def _take_locally(self, charges: Sequence[Charge]) -> list[float]:
        now = time.monotonic()
        debts = [(charge, max(self._full_at.get(charge.bucket, now) - now, 0)) for charge in charges]
        waits = [max(debt_s - charge.max_debt_s, 0) for charge, debt_s in debts]
        if not any(waits):
            self._full_at.update((charge.bucket, now + debt_s + charge.cost_s) for charge, debt_s in debts)
        return waits

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.aclose()

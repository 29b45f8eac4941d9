"""Token buckets that every gateway shares through Redis. Without Redis, or while it is down, each keeps its own.

A bucket holds a minute's allowance and refills evenly. Its state is its *debt*: the seconds until it is full.
That is kept with the limit that it was counted at, so that it can be converted when the limit changes.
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
# The limit has a key of its own, because a gateway of release 73b6fa9 reads the first key as one number.
_TAKE = """
local clock = redis.call('TIME')
local now, window, buckets, waits, refused = clock[1] + clock[2] / 1e6, tonumber(ARGV[1]), {}, {}, false
for i = 1, #KEYS / 2 do
    local limit, amount, forced = tonumber(ARGV[3 * i - 1]), tonumber(ARGV[3 * i]), ARGV[3 * i + 1] == '1'
    local debt = math.max((redis.call('GET', KEYS[2 * i - 1]) or 0) - now, 0)
    local before = tonumber(redis.call('GET', KEYS[2 * i]) or limit)
    limit = forced and before or limit
    debt = math.min(debt * before / limit, math.max(debt, window))
    local wait = forced and 0 or math.max(debt - (window - window / limit + 1e-3), 0)
    buckets[i] = {debt = debt, cost = amount * window / limit, limit = limit, changed = limit ~= before}
    waits[i], refused = tostring(wait), refused or wait > 0
end
for i, bucket in ipairs(buckets) do
    if bucket.changed or not refused then
        local debt = math.max(bucket.debt + (refused and 0 or bucket.cost), 0)
        redis.call('SET', KEYS[2 * i - 1], string.format('%.6f', now + debt), 'EX', math.ceil(debt) + 1)
        redis.call('SET', KEYS[2 * i], string.format('%.0f', bucket.limit), 'EX', math.ceil(debt) + 1)
    end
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
    """It corrects an earlier charge. Its `per_minute` may be out of date by now, so the bucket keeps its own."""


class TokenBuckets:
    def __init__(self, redis_url: str | None) -> None:
        self._redis: redis.Redis | None = None
        if redis_url:
            self._redis = RedisAddress.parse(redis_url).async_client(retry=Retry(NoBackoff(), 1), **REDIS_TIMEOUTS)
            self._script = self._redis.register_script(_TAKE)
        self._local_until = 0.0
        self._local: dict[str, tuple[float, int]] = {}
        """When each bucket will be full, and the limit at which it refills."""

    async def take(self, charges: Sequence[Charge]) -> list[float]:
        """Apply all the charges or none. Returns the seconds that each would have to wait: all 0 if they applied."""
        if self._redis is not None and time.monotonic() >= self._local_until:
            keys = [f"slackwater:rate:{charge.bucket}{part}" for charge in charges for part in ("", ":limit")]
            arguments = [WINDOW_S]
            for charge in charges:
                arguments += [charge.per_minute, charge.amount, int(charge.even_if_empty)]
            try:
                return list(map(float, await self._script(keys, arguments)))
            except redis.RedisError as error:
                log.warning("Redis is unavailable, so this gateway counts rate limits alone: %s", error)
                self._local_until = time.monotonic() + RECONNECT_S
        return self._take_locally(charges)

    def _take_locally(self, charges: Sequence[Charge]) -> list[float]:
        now = time.monotonic()
        buckets, waits = [], []
        for charge in charges:
            full_at, before = self._local.get(charge.bucket, (now, charge.per_minute))
            limit, debt_s = before if charge.even_if_empty else charge.per_minute, max(full_at - now, 0)
            # The units that are owed stay the same, except that a lower limit does no more than empty the bucket.
            debt_s = min(debt_s * before / limit, max(debt_s, WINDOW_S))
            buckets.append((charge, limit, debt_s))
            # A charge is allowed if the bucket holds one unit. A larger charge overdraws it, and later ones wait.
            waits.append(0.0 if charge.even_if_empty else max(debt_s - (WINDOW_S - WINDOW_S / limit + 1e-3), 0))
        for charge, limit, debt_s in buckets:
            cost_s = 0 if any(waits) else charge.amount * WINDOW_S / limit
            self._local[charge.bucket] = now + debt_s + cost_s, limit
        return waits

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.aclose()

"""Token buckets that every gateway shares through Redis. Without Redis, or while it is down, each keeps its own.

A bucket holds a minute's allowance and refills evenly. Its whole state is its *debt*: the seconds until it is full.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from slackwater.store.doorbell import RECONNECT_S, REDIS_TIMEOUT_S

log = logging.getLogger(__name__)

WINDOW_S = 60.0

# `Buckets._take_here`, on Redis's clock. Lua's numbers would come back as integers, so the waits are text.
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


class Draw(NamedTuple):
    bucket: str
    per_minute: int
    amount: int
    """A negative amount is given back."""
    even_if_empty: bool = False

    @property
    def cost_s(self) -> float:
        return self.amount * WINDOW_S / self.per_minute

    @property
    def most_debt_s(self) -> float:
        """The bucket need hold only one unit. A larger draw overdraws it, and those who come later wait."""
        return 1e15 if self.even_if_empty else WINDOW_S - WINDOW_S / self.per_minute + 1e-3


class Buckets:
    def __init__(self, redis_url: str | None) -> None:
        self._redis: redis.Redis | None = None
        if redis_url:
            timeouts: dict[str, Any] = {"socket_timeout": REDIS_TIMEOUT_S, "socket_connect_timeout": REDIS_TIMEOUT_S}
            # The ordinary pool fails when it is used up, which would let a burst switch the shared limits off.
            pool = redis.BlockingConnectionPool.from_url(redis_url, retry=Retry(NoBackoff(), 1), **timeouts)
            self._redis = redis.Redis.from_pool(pool)
            self._script = self._redis.register_script(_TAKE)
        self._alone_until = 0.0
        self._full_at: dict[str, float] = {}

    async def take(self, draws: Sequence[Draw]) -> list[float]:
        """Make all the draws or none. Returns the seconds that each would have to wait: all 0 if they were made."""
        if self._redis is not None and time.monotonic() >= self._alone_until:
            keys = [f"slackwater:rate:{draw.bucket}" for draw in draws]
            arguments = [seconds for draw in draws for seconds in (draw.cost_s, draw.most_debt_s)]
            try:
                return list(map(float, await self._script(keys, arguments)))
            except redis.RedisError as error:
                log.warning("Redis is unavailable, so this gateway counts rate limits alone: %s", error)
                self._alone_until = time.monotonic() + RECONNECT_S
        return self._take_here(draws)

    def _take_here(self, draws: Sequence[Draw]) -> list[float]:
        now = time.monotonic()
        debts = [(draw, max(self._full_at.get(draw.bucket, now) - now, 0)) for draw in draws]
        waits = [max(debt_s - draw.most_debt_s, 0) for draw, debt_s in debts]
        if not any(waits):
            self._full_at.update((draw.bucket, now + debt_s + draw.cost_s) for draw, debt_s in debts)
        return waits

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.aclose()

"""Each key's limits on sync requests and tokens per minute. Queued work has none."""

import math

from slackwater.core.errors import RateLimited
from slackwater.core.settings import Settings
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.store.accounts.rates import Charge, TokenBuckets
from slackwater.store.types import Key


class RateLimiter:
    """Charges a request's estimated prompt up front, so a burst cannot outrun the limit, and the rest at its end."""

    def __init__(self, buckets: TokenBuckets, defaults: Settings) -> None:
        self._buckets = buckets
        self._defaults = defaults

    async def admit(self, key: Key, tokens: int) -> None:
        charges = {
            unit: charge
            for unit, amount in (("requests", 1), ("tokens", tokens))
            if (charge := self._charge(key, unit, amount))
        }
        if not charges:
            return
        wait_s, unit = max(zip(await self._buckets.take(list(charges.values())), charges, strict=True))
        if seconds := math.ceil(wait_s):
            limit = f"{charges[unit].per_minute:,} {unit} per minute"
            raise RateLimited(f"This key is past its limit of {limit}; wait {seconds} s, {OR_QUEUE_IT}.", seconds)

    async def settle(self, key: Key, more_tokens: int) -> None:
        if more_tokens and (charge := self._charge(key, "tokens", more_tokens)):
            await self._buckets.take([charge._replace(even_if_empty=True)])

    def _charge(self, key: Key, unit: str, amount: int) -> Charge | None:
        per_minute = getattr(key, f"{unit}_per_minute") or getattr(self._defaults, f"{unit}_per_minute")
        return Charge(f"{{{key.id}}}:{unit}", per_minute, amount) if per_minute else None

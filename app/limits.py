"""Each key's limits on sync requests and tokens per minute. Queued work has none."""

import math
from collections.abc import Iterable

from slackwater.core.errors import RateLimited
from slackwater.core.requests import GenerateRequest, Request
from slackwater.core.settings import Settings
from slackwater.protocol.errors import OR_QUEUE_IT
from slackwater.store.rates import Buckets, Draw
from slackwater.store.types import Key

_CHARACTERS_PER_TOKEN = 4


def estimate_prompt_tokens(requests: Iterable[Request]) -> int:
    """Only workers have a tokenizer."""
    return sum(
        len(each.token_ids)
        if isinstance(each, GenerateRequest) and each.token_ids
        else each.characters // _CHARACTERS_PER_TOKEN
        for each in requests
    )


class Limiter:
    """A request draws its estimated prompt up front, so a burst cannot outrun the count, and the rest when it ends."""

    def __init__(self, buckets: Buckets, defaults: Settings) -> None:
        self._buckets = buckets
        self._defaults = defaults

    async def admit(self, key: Key, tokens: int) -> None:
        draws = {
            unit: draw
            for unit, amount in (("requests", 1), ("tokens", tokens))
            if (draw := self._draw(key, unit, amount))
        }
        if not draws:
            return
        wait_s, unit = max(zip(await self._buckets.take(list(draws.values())), draws, strict=True))
        if seconds := math.ceil(wait_s):
            limit = f"{draws[unit].per_minute:,} {unit} per minute"
            raise RateLimited(f"This key is past its limit of {limit}; wait {seconds} s, {OR_QUEUE_IT}.", seconds)

    async def settle(self, key: Key, more_tokens: int) -> None:
        if more_tokens and (draw := self._draw(key, "tokens", more_tokens)):
            await self._buckets.take([draw._replace(even_if_empty=True)])

    def _draw(self, key: Key, unit: str, amount: int) -> Draw | None:
        per_minute = getattr(key, f"{unit}_per_minute") or getattr(self._defaults, f"{unit}_per_minute")
        return Draw(f"{{{key.id}}}:{unit}", per_minute, amount) if per_minute else None

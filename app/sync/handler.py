"""A sync or flex request, from its admission to its accounting."""

import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from slackwater.app.metrics import Metrics
from slackwater.app.sync.dispatch import Deltas, Dispatcher
from slackwater.app.sync.meter import UsageMeter
from slackwater.app.sync.rate_limits import RateLimiter, estimate_prompt_tokens
from slackwater.core.errors import Kind, RequestError
from slackwater.core.logs import request_id
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Usage
from slackwater.protocol.common.options import RequestOptions
from slackwater.protocol.internal import Call, TokenizerRequest
from slackwater.store.accounts.keys import require_budget
from slackwater.store.types import Key, UsageRecord


@dataclass(frozen=True, slots=True)
class SyncHandler:
    limiter: RateLimiter
    dispatcher: Dispatcher
    meter: UsageMeter
    metrics: Metrics

    async def generate(self, key: Key, model: str, requests: Sequence[Request], options: RequestOptions) -> Deltas:
        tier, stream, reject_if_busy, affinity = options
        calls = [Call(each, tier, key.account, reject_if_busy, stream, model, request_id.get()) for each in requests]
        began, first_at, outcome = time.monotonic(), None, "abandoned"
        # Tokens, as the rate limit counts them. A client that disconnects pays for what it was sent.
        charged = used = 0
        try:
            require_budget(key)
            await self.limiter.admit(key, estimate := estimate_prompt_tokens(requests))
            charged = used = estimate
            async with aclosing(self.dispatcher.generate(model, calls, affinity)) as answer:
                async for deltas in answer:
                    first_at = first_at or time.monotonic()
                    used += len(deltas)
                    if usage := deltas[-1].usage:
                        outcome, used = "ok", usage.total_tokens
                        self.meter.count(UsageRecord(key, model, tier, usage, len(requests)))
                    if usage and tier is Tier.SYNC:
                        steps = usage.completion_tokens / (len(requests) * requests[0].choices) - 1
                        self.metrics.time(model, began, first_at if stream else None, steps)
                    yield deltas
        except RequestError as error:
            outcome, used = error.failure.kind, used if first_at else 0
            raise
        finally:
            if outcome in ("abandoned", Kind.CANCELLED) and first_at:
                # The worker's usage will never arrive. Without this estimate, leaving or stalling would be free.
                self.meter.count(UsageRecord(key, model, tier, Usage(charged, 0, used - charged), len(requests)))
            if tier is Tier.SYNC:
                self.metrics.count(model, outcome)
            await self.limiter.settle(key, used - charged)

    async def tokenize(self, key: Key, model: str, request: TokenizerRequest) -> Deltas:
        """It counts toward the rate limits. It uses no device, so it has no usage and is not timed."""
        require_budget(key)
        await self.limiter.admit(key, estimate := estimate_prompt_tokens([request]))
        call = Call(request, Tier.SYNC, key.account, stream=False, model=model, request_id=request_id.get())
        try:
            async with aclosing(self.dispatcher.generate(model, [call], None)) as answer:
                async for deltas in answer:
                    yield deltas
        except RequestError:
            await self.limiter.settle(key, -estimate)
            raise

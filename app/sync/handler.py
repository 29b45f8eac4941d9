"""A sync or flex request, from its admission to its accounting."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from slackwater.app.directory import Directory
from slackwater.app.metrics import Metrics
from slackwater.app.sync.dispatch import Deltas, Dispatcher
from slackwater.app.sync.meter import UsageMeter
from slackwater.app.sync.rate_limits import RateLimiter
from slackwater.app.sync.worker_call import WorkerCall
from slackwater.core.errors import Kind, RequestError
from slackwater.core.logs import request_id
from slackwater.core.models import Prices
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Usage
from slackwater.protocol.common.options import RequestOptions
from slackwater.protocol.common.token_estimate import estimate_prompt_tokens
from slackwater.protocol.internal import Call, TokenizerRequest
from slackwater.store.accounts.keys import require_budget
from slackwater.store.types import Key, UsageRecord

_CLOSE_S = 3.0


class _Payer(NamedTuple):
    """Whose usage a request is, and at what prices."""

    key: Key
    model: str
    tier: Tier
    prices: Prices | None

    def record(self, usage: Usage, requests: int) -> UsageRecord:
        cost = self.prices.nanodollars(usage, self.tier) if self.prices else None
        return UsageRecord(self.key, self.model, self.tier, usage, requests, cost)


@dataclass(frozen=True, slots=True)
class SyncHandler:
    limiter: RateLimiter
    dispatcher: Dispatcher
    meter: UsageMeter
    metrics: Metrics
    directory: Directory
    _billing: set[asyncio.Task[None]] = field(default_factory=set, init=False)

    async def generate(self, key: Key, model: str, requests: Sequence[Request], options: RequestOptions) -> Deltas:
        tier, stream, reject_if_busy, affinity = options
        calls = [Call(each, tier, key.account, reject_if_busy, stream, model, request_id.get()) for each in requests]
        began, first_at, outcome = time.monotonic(), None, "abandoned"
        charged = used = 0  # Tokens, as the rate limit counts them.
        accepted: list[WorkerCall] = []
        listed = self.directory.models.get(model)

        def payer() -> _Payer:
            """At the prices in force now. A model that was removed meanwhile keeps those that it had."""
            current = self.directory.models.get(model, listed)
            return _Payer(key, model, tier, current.prices if current else None)

        try:
            require_budget(key)
            await self.limiter.admit(key, estimate := estimate_prompt_tokens(requests))
            charged = used = estimate
            async with aclosing(self.dispatcher.generate(model, calls, affinity, accepted)) as answer:
                async for deltas in answer:
                    first_at = first_at or time.monotonic()
                    used += len(deltas)
                    if usage := deltas[-1].usage:
                        outcome, used = "ok", usage.total_tokens
                        self.meter.count(payer().record(usage, len(requests)))
                    if usage and tier is Tier.SYNC:
                        steps = usage.completion_tokens / (len(requests) * requests[0].choices) - 1
                        self.metrics.time(model, began, first_at if stream else None, steps)
                    yield deltas
        except RequestError as error:
            outcome, used = error.failure.kind, used if first_at else 0
            raise
        finally:
            if tier is Tier.SYNC:
                self.metrics.count(model, outcome)
            abandoned = outcome in ("abandoned", Kind.CANCELLED)
            billed = [call for call in accepted if abandoned or not call.server_failed]
            if abandoned or (outcome != "ok" and any(call.usage.total_tokens for call in billed)):
                self._billing.add(task := asyncio.create_task(self._bill_unfinished(payer(), billed, charged)))
                task.add_done_callback(self._billing.discard)
            else:
                await self.limiter.settle(key, used - charged)

    async def _bill_unfinished(self, payer: _Payer, calls: list[WorkerCall], charged: int) -> None:
        """Count the tokens that ran, once the workers have stopped the calls and reported them."""
        try:
            for call in calls:
                await call.closed.wait()
        finally:
            begun = [call.usage for call in calls if call.usage.total_tokens]
            usage = sum(begun, Usage())
            if begun:
                self.meter.count(payer.record(usage, len(begun)))
        await self.limiter.settle(payer.key, usage.total_tokens - charged)

    async def close(self) -> None:
        """Give the workers a moment to report on abandoned requests. Those that they have not are estimated."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._billing, return_exceptions=True), _CLOSE_S)

    async def tokenize(self, key: Key, model: str, request: TokenizerRequest) -> Deltas:
        """It counts toward the rate limits. It uses no device, so it has no usage and is not timed."""
        require_budget(key)
        await self.limiter.admit(key, estimate := estimate_prompt_tokens([request]))
        call = Call(request, Tier.SYNC, key.account, stream=False, model=model, request_id=request_id.get())
        try:
            async with aclosing(self.dispatcher.generate(model, [call], None, [])) as answer:
                async for deltas in answer:
                    yield deltas
        except RequestError:
            await self.limiter.settle(key, -estimate)
            raise

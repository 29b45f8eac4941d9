"""What account B measures: its live latency, its queued rate and its webhook's delay."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from benchmarks.isolation.account import Account
from slackwater.cli.bench.target import Target, fixed_length, words
from tests.support.services import Post, Receiver, Reply

LIVE_REQUESTS, LIVE_TOKENS = 9, (32, 8)
ITEMS, ITEM_TOKENS = 128, (8, 8)
PATIENCE_S = 8.0
"""How long B waits for each of its three figures."""
RESTARTS_S = 90.0

_seeds = itertools.count()


def item(**fields: object) -> dict[str, Any]:
    """An ordinary item, whose prompt is in no cache."""
    return fixed_length(words(ITEM_TOKENS[0], next(_seeds)), ITEM_TOKENS[1]) | {"raw": True} | fields


@dataclass(frozen=True)
class Figures:
    first_token_s: float
    per_token_s: float
    queued_tokens_per_s: float
    webhook_s: float
    errors: list[str]


class Bystander:
    def __init__(self, account: Account, target: Target, receiver: Receiver) -> None:
        self._account, self._target, self._receiver = account, target, receiver
        self._announced_at: dict[str, float] = {}
        self._errors: list[str] = []
        receiver.respond = self._accept

    async def measure(self) -> Figures:
        """One figure at a time, so that B does not slow itself."""
        first_token_s, per_token_s = await self._live()
        webhook_s, rate = await self._webhook(), await self._queued()
        errors, self._errors = self._errors, []
        return Figures(first_token_s, per_token_s, rate, webhook_s, errors)

    @asynccontextmanager
    async def items_beside(self) -> AsyncIterator[None]:
        """Have items running as the block starts. The next `measure` reports any that did not succeed."""
        batch = await self._account.submit([item(max_tokens=32) for _ in range(24)])
        yield
        progress = (await self._account.wait(batch, RESTARTS_S))["progress"]
        if progress["succeeded"] < progress["total"]:
            self._errors.append(f"B's items ended as {progress}")
        deadline = time.monotonic() + RESTARTS_S
        while (await self._target.stream("Back?", 1)).error and time.monotonic() < deadline:
            await asyncio.sleep(0.5)

    async def _live(self) -> tuple[float, float]:
        """Medians, in which a request that failed or ran out of time counts as endless."""
        timings, deadline = [], time.monotonic() + PATIENCE_S
        while len(timings) < LIVE_REQUESTS and (left_s := deadline - time.monotonic()) > 0:
            stream = self._target.stream(words(LIVE_TOKENS[0], next(_seeds)), LIVE_TOKENS[1])
            try:
                answer = await asyncio.wait_for(stream, left_s)
            except TimeoutError:
                timings.append((math.inf, math.inf))
                break
            if answer.error:
                self._errors.append(f"B's live request got {answer.error}")
            timings.append((math.inf, math.inf) if answer.error else (answer.first_token_s, answer.per_token_s))
            await asyncio.sleep(0.03)
        first_token_s, per_token_s = map(statistics.median, zip(*timings, strict=True))
        return first_token_s, per_token_s

    async def _webhook(self) -> float:
        """From the submit of a one-item batch until the event of its end arrives."""
        began = time.monotonic()
        batch = await self._account.submit([item(max_tokens=1)], webhook_url=self._receiver.url)
        while batch not in self._announced_at and time.monotonic() < began + PATIENCE_S:
            await asyncio.sleep(0.02)
        return self._announced_at.get(batch, math.inf) - began

    async def _queued(self) -> float:
        """Input and output tokens per second, from a batch's submit to its end. The wait for a first slot counts."""
        batch, began = await self._account.submit([item() for _ in range(ITEMS)]), time.monotonic()
        info = await self._account.wait(batch, PATIENCE_S)
        seconds = time.monotonic() - began
        if info["progress"]["pending"]:
            await self._account.cancel(batch)
        else:
            created, ended = (datetime.fromisoformat(info[name]) for name in ("created_at", "ended_at"))
            seconds = (ended - created).total_seconds()
        if info["progress"]["failed"]:
            self._errors.append(f"{info['progress']['failed']} of B's items failed")
        return info["usage"]["total_tokens"] / seconds

    def _accept(self, post: Post) -> Reply:
        if post.event["type"].endswith("succeeded"):
            self._announced_at.setdefault(post.event["payload"]["requestId"], time.monotonic())
        return Reply()

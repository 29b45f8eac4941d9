"""Replay a trace as sync traffic: with an empty queue, beside a backlog, and empty once more to show the noise."""

import asyncio
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from slackwater.cli.bench.backlog import Backlog
from slackwater.cli.bench.target import Answer, Target, words
from slackwater.cli.bench.trace import Arrival
from slackwater.core.errors import SlackwaterError

T = TypeVar("T")

_PROBES = 7
_LEAD_S = 0.5
_WARM_ITEMS = 64
_STUCK_S = 300.0
_SETTLE_S = 3.0  # for cancelled work to leave the server


@dataclass(slots=True)
class Replay:
    started: float
    answers: list[Answer]
    queued_tokens: int = 0
    alone_tokens_per_s: float = 0.0
    """The backlog's pace with no sync traffic, just before and just after."""
    progress: list[tuple[float, int]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return max(answer.ended for answer in self.answers) - self.started

    @property
    def idle_share(self) -> float:
        return 1 - _covered_s((answer.due, answer.ended) for answer in self.answers) / self.seconds


def _covered_s(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


async def fit_time_scale(target: Target, arrivals: list[Arrival], busy: float) -> float:
    """The stretch of time at which some request would be in flight for `busy` of it, judging by a few probes."""
    prompt_tokens = round(statistics.mean(arrival.prompt_tokens for arrival in arrivals))
    probes = [await target.stream(words(prompt_tokens, secrets.token_hex()), 8) for _ in range(_PROBES)]
    if errors := [probe.error for probe in probes if probe.error]:
        raise SlackwaterError(f"A trial request failed with {errors[0]}")
    prefill_s = statistics.median(probe.first_token_s for probe in probes) / prompt_tokens
    token_s = statistics.median(probe.per_token_s for probe in probes)

    def busy_share(scale: float) -> float:
        """Prefills take turns and hold up every stream; decodes share their steps."""
        busy_s = free_at = prefilled_at = 0.0
        for arrival in arrivals:
            at, own_s = arrival.at_s * scale, arrival.prompt_tokens * prefill_s
            prefilled_at = max(at, prefilled_at) + own_s
            end = max(max(free_at, at) + own_s, prefilled_at + (arrival.output_tokens - 1) * token_s)
            busy_s, free_at = busy_s + end - max(free_at, at), end
        return busy_s / free_at

    low, high = 1e-6, 1e6
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if busy_share(middle) > busy else (low, middle)
    return high


def scale_time(arrivals: list[Arrival], scale: float) -> list[Arrival]:
    return [replace(arrival, at_s=arrival.at_s * scale) for arrival in arrivals]


async def replay(target: Target, arrivals: list[Arrival]) -> Replay:
    """Open loop: each request is sent when it is due, however the others fare."""
    salt = secrets.token_hex()  # new words each time, so that no replay finds the last one's in a cache
    prompts = [_prompt(arrival, salt, index) for index, arrival in enumerate(arrivals)]
    started = time.monotonic() + _LEAD_S
    streams = [target.stream(p, a.output_tokens, started + a.at_s) for p, a in zip(prompts, arrivals, strict=True)]
    return Replay(started, await asyncio.gather(*streams))


def _prompt(arrival: Arrival, salt: str, index: int) -> str:
    shared = "".join(words(arrival.block_tokens, (salt, "block", name)) for name in arrival.prefix).split()
    own = words(max(0, arrival.prompt_tokens - len(shared)), (salt, index))
    return "".join(f" {word}" for word in shared[: arrival.prompt_tokens]) + own


async def replay_beside(target: Target, arrivals: list[Arrival], backlog: Backlog, alone_s: float) -> Replay:
    async def mark() -> tuple[int, float]:
        return await backlog.tokens(), time.monotonic()

    async def phases() -> Replay:
        before = await mark()
        await asyncio.sleep(alone_s - _LEAD_S)
        replaying = asyncio.ensure_future(replay(target, arrivals))
        await asyncio.sleep(_LEAD_S)
        start = await mark()
        result = await replaying
        end = await mark()
        await asyncio.sleep(alone_s)
        after = await mark()
        result.queued_tokens, result.progress = end[0] - start[0], backlog.progress
        alone_tokens = start[0] - before[0] + after[0] - end[0]
        result.alone_tokens_per_s = alone_tokens / (start[1] - before[1] + after[1] - end[1])
        return result

    return await beside(backlog, phases)


async def beside(backlog: Backlog, work: Callable[[], Awaitable[T]]) -> T:
    """Do `work` once the backlog has reached its steady pace."""

    async def warm_then_work() -> T:
        deadline = time.monotonic() + _STUCK_S
        while backlog.finished < _WARM_ITEMS:
            if time.monotonic() > deadline:
                raise SlackwaterError("The backlog is hardly moving: check that the queue is not paused or gated.")
            await asyncio.sleep(0.1)
        return await work()

    supply, working = asyncio.create_task(backlog.run()), asyncio.create_task(warm_then_work())
    try:
        done, _ = await asyncio.wait([supply, working], return_when=asyncio.FIRST_COMPLETED)
        result = working.result() if working in done else supply.result()
    finally:
        supply.cancel()
        working.cancel()
        await asyncio.gather(supply, working, return_exceptions=True)
    await asyncio.sleep(_SETTLE_S)
    return result

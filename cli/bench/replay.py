"""Replay a trace as sync traffic: with an empty queue, beside a backlog, and empty once more to show the noise."""

import asyncio
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

from slackwater.cli.bench.backlog import Backlog
from slackwater.cli.bench.target import RequestTiming, Target, words
from slackwater.cli.bench.trace import Arrival
from slackwater.core.errors import SlackwaterError

T = TypeVar("T")

_PROBES = 7
_STUCK_S = 300.0
_SETTLE_S = 1.5  # for cancelled work to leave the server


class TraceSlice(NamedTuple):
    arrivals: list[Arrival]
    seconds: float
    """The time until the next slice's first arrival."""


@dataclass(slots=True)
class Replay:
    """Times count from the replay's start."""

    answers: list[RequestTiming] = field(default_factory=list)
    seconds: float = 0.0
    queued: list[tuple[float, int]] = field(default_factory=lambda: [(0.0, 0)])
    """Pairs of a time and the queued tokens finished by then."""
    alone_tokens: int = 0
    alone_s: float = 0.0
    """The backlog's work and time with no sync traffic, just before and just after."""

    def extend(self, part: "Replay") -> None:
        """Append the replay of a later slice of the trace, as if no time lay between them."""
        self.answers += [answer.shifted(self.seconds) for answer in part.answers]
        self.queued += [(self.seconds + at_s, self.queued[-1][1] + tokens) for at_s, tokens in part.queued[1:]]
        self.seconds += part.seconds
        self.alone_tokens += part.alone_tokens
        self.alone_s += part.alone_s

    @property
    def idle_share(self) -> float:
        return 1 - _covered_s((answer.due, answer.ended) for answer in self.answers) / self.seconds


def _covered_s(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


async def fit_time_scale(target: Target, arrivals: list[Arrival], rounds: int, busy: float) -> float:
    """The time scale at which a request is in flight for the share `busy` of the time, estimated from a few probes."""
    prompt_tokens = round(statistics.mean(arrival.prompt_tokens for arrival in arrivals))
    probes = [await target.stream(words(prompt_tokens, secrets.token_hex()), 8) for _ in range(_PROBES)]
    if errors := [probe.error for probe in probes if probe.error]:
        raise SlackwaterError(f"A trial request failed with {errors[0]}")
    prefill_s = statistics.median(probe.first_token_s for probe in probes) / prompt_tokens
    token_s = statistics.median(probe.per_token_s for probe in probes)

    def busy_share(scale: float) -> float:
        """Prefills take turns and hold up every stream; decodes share their steps."""
        busy_s = total_s = 0.0
        for part in split_trace(arrivals, scale, rounds):
            free_at = prefilled_at = 0.0
            for arrival in part.arrivals:
                start, own_s = max(free_at, arrival.at_s), arrival.prompt_tokens * prefill_s
                prefilled_at = max(arrival.at_s, prefilled_at) + own_s
                free_at = max(start + own_s, prefilled_at + (arrival.output_tokens - 1) * token_s)
                busy_s += free_at - start
            total_s += max(free_at, part.seconds)
        return busy_s / total_s

    low, high = 1e-6, 1e6
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if busy_share(middle) > busy else (low, middle)
    return high


def split_trace(arrivals: list[Arrival], time_scale: float, rounds: int) -> list[TraceSlice]:
    """Scale the arrival times, and split the trace into slices with equal numbers of requests."""
    edges = sorted({len(arrivals) * index // rounds for index in range(rounds + 1)})
    parts = []
    for first, stop in pairwise(edges):
        begin_s, end_s = arrivals[first].at_s, arrivals[min(stop, len(arrivals) - 1)].at_s
        own = [replace(arrival, at_s=(arrival.at_s - begin_s) * time_scale) for arrival in arrivals[first:stop]]
        parts.append(TraceSlice(own, (end_s - begin_s) * time_scale))
    return parts


async def replay(target: Target, part: TraceSlice, salt: str, backlog: Backlog | None = None) -> Replay:
    """Open loop: each request is sent when it is due, however the others fare.

    `salt` picks the words, so that no replay finds another's in a cache.
    """
    prompts = [prompt_for(arrival, salt) for arrival in part.arrivals]
    before = await backlog.tokens() if backlog else 0
    started = time.monotonic()
    streams = [target.stream(p, a.output_tokens, started + a.at_s) for p, a in zip(prompts, part.arrivals, strict=True)]
    answers = await asyncio.gather(*streams)
    await asyncio.sleep(started + part.seconds - time.monotonic())
    result = Replay([answer.shifted(-started) for answer in answers], time.monotonic() - started)
    if backlog:
        result.queued += [(at - started, tokens - before) for at, tokens in backlog.progress if at > started]
        result.queued.append((result.seconds, await backlog.tokens() - before))
    return result


def prompt_for(arrival: Arrival, salt: str) -> str:
    shared = "".join(words(arrival.block_tokens, (salt, "block", name)) for name in arrival.prefix).split()
    own = words(max(0, arrival.prompt_tokens - len(shared)), secrets.token_hex())
    return "".join(f" {word}" for word in shared[: arrival.prompt_tokens]) + own


async def replay_with_backlog(target: Target, part: TraceSlice, salt: str, backlog: Backlog, alone_s: float) -> Replay:
    async def phases() -> Replay:
        first, started = await backlog.tokens(), time.monotonic()
        await asyncio.sleep(alone_s)
        result = await replay(target, part, salt, backlog)
        await asyncio.sleep(alone_s)
        result.alone_tokens = await backlog.tokens() - first - result.queued[-1][1]
        result.alone_s = time.monotonic() - started - result.seconds
        return result

    return await with_backlog(backlog, phases)


async def with_backlog(backlog: Backlog, work: Callable[[], Awaitable[T]]) -> T:
    """Start the backlog, and run `work` once the backlog has reached a steady throughput."""

    async def warm_then_work() -> T:
        deadline = time.monotonic() + _STUCK_S
        while backlog.finished < backlog.warm_items:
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

"""Live streams that never stop, a backlog beside them, and what each gets from a running Slackwater."""

import asyncio
import itertools
import json
import random
import secrets
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from slackwater.cli.bench.backlog import batch_info, cancel, submit_path
from slackwater.cli.bench.target import RequestTiming, Target, fixed_length, words

_POLL_S = 0.1


class Lengths(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True)
class SteadyLoad:
    live: Lengths
    queued: Lengths
    """Each item's output is from half to one and a half times this, so that items do not end in waves."""
    items: int
    """The size of each backlog, which must outlast `warm_s` and `window_s`."""
    warm_s: float
    window_s: float
    finished_only: bool = False
    """Count the tokens of finished items. An attached server's running count includes those that it generates twice."""


class Pace(NamedTuple):
    requests: int
    token_ms: float
    """The median, over requests, of the mean time per output token."""
    first_token_ms: float
    gap_p99_ms: float

    @classmethod
    def of(cls, timings: list[RequestTiming]) -> "Pace":
        if not timings:
            raise RuntimeError("No live request both began and ended in the window: make the window longer.")
        gaps = np.concatenate([np.diff(each.chunks) for each in timings])
        return cls(
            len(timings),
            1000 * statistics.median(each.per_token_s for each in timings),
            1000 * statistics.median(each.first_token_s for each in timings),
            1000 * float(np.percentile(gaps, 99)),
        )


async def set_controls(target: Target, **controls: Any) -> None:
    await target.call("PATCH", f"/admin/models/{quote(target.model, safe='')}/controls", json.dumps(controls).encode())


async def stream(target: Target, lengths: Lengths) -> RequestTiming:
    """One live request, whose prompt is in no cache."""
    timing = await target.stream(words(lengths.prompt, secrets.token_hex()), lengths.output)
    if timing.error:
        raise RuntimeError(f"A live request failed with {timing.error}")
    return timing


def batch_body(lengths: list[Lengths], **fields: Any) -> bytes:
    seed = secrets.token_hex()
    items = (fixed_length(words(each.prompt, (seed, index)), each.output) for index, each in enumerate(lengths))
    return json.dumps({"requests": [item | {"raw": True} | fields for item in items]}).encode()


@asynccontextmanager
async def submitted(target: Target, body: bytes) -> AsyncIterator[str]:
    """A batch's id. What is left of the batch is cancelled afterwards, and has left the engine when the block ends."""
    batch_id = (await target.call("POST", submit_path(target), body))["result"]["request_id"]
    try:
        yield batch_id
    finally:
        if (await batch_info(target, batch_id))["progress"]["pending"]:
            await cancel(target, batch_id)
            await ended(target, batch_id)


async def ended(target: Target, batch_id: str) -> Any:
    while (info := await batch_info(target, batch_id))["progress"]["pending"]:
        await asyncio.sleep(_POLL_S)
    return info


class Steady:
    """Each measurement has a new backlog. With an old one, items that are past their prefill would flatter the rate."""

    def __init__(self, target: Target, load: SteadyLoad) -> None:
        self._target, self._load = target, load
        self._timings: list[RequestTiming] = []

    @asynccontextmanager
    async def streams(self, count: int) -> AsyncIterator[None]:
        """Each stream repeats one request after another. Their first ones differ in length, which staggers them."""
        live, started = self._load.live, asyncio.Semaphore(0)

        async def repeat(index: int) -> None:
            await stream(self._target, live._replace(output=max(live.output * (index + 1) // count, 1)))
            started.release()
            while True:
                self._timings.append(await stream(self._target, live))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(repeat(index)) for index in range(count)]
            for _ in tasks:
                await started.acquire()
            yield
            for task in tasks:
                task.cancel()

    async def pace_alone(self) -> Pace:
        """Call it inside `streams`. The queue is empty."""
        began = time.monotonic()
        await asyncio.sleep(self._load.window_s / 2)
        return self._pace(began, time.monotonic())

    async def queue_alone(self) -> float:
        """Input and output tokens a second."""
        return (await self._run_backlog())[0]

    async def both(self, token_target_ms: float | None) -> tuple[Pace, float]:
        """Call it inside `streams`. The live streams' pace, and the queue's tokens a second."""
        await set_controls(self._target, token_target_ms=token_target_ms)
        try:
            rate, began, until = await self._run_backlog()
        finally:
            await set_controls(self._target, token_target_ms=None)
        return self._pace(began, until), rate

    def _pace(self, began: float, until: float) -> Pace:
        return Pace.of([each for each in self._timings if began <= each.due and each.ended <= until])

    async def _run_backlog(self) -> tuple[float, float, float]:
        """The queue's rate, and when its window began and ended."""
        load, (prompt, output) = self._load, self._load.queued
        outputs = list(range(max(output // 2, 1), output + output // 2 + 1))
        random.Random(0).shuffle(outputs)
        lengths = [Lengths(prompt, each) for each in itertools.islice(itertools.cycle(outputs), load.items)]
        async with submitted(self._target, batch_body(lengths)) as batch_id:
            await asyncio.sleep(load.warm_s)
            began, (first_s, first_tokens) = time.monotonic(), await self._progress(batch_id)
            await asyncio.sleep(load.window_s)
            until, (last_s, last_tokens) = time.monotonic(), await self._progress(batch_id)
            progress = (await batch_info(self._target, batch_id))["progress"]
        if progress["failed"] or progress["pending"] < load.items / 4:
            raise RuntimeError(f"The backlog failed or ran low, so its rate means nothing: {progress}")
        if last_s == first_s:
            raise RuntimeError("The worker made no report in the window: make the window longer.")
        return (last_tokens - first_tokens) / (last_s - first_s), began, until

    async def _progress(self, batch_id: str) -> tuple[float, int]:
        """A time, and the queued tokens up to it.

        The engine counts each token when it is first computed, so a short window does not depend on which items end in
        it. The worker reports that count every 2 s together with the time that it covers.
        """
        if self._load.finished_only:
            return time.monotonic(), (await batch_info(self._target, batch_id))["usage"]["total_tokens"]
        history = await self._target.call("GET", "/admin/history")
        return history["reported_s"] or 0.0, history["queued_tokens"] or 0

"""Sends a sync request to the least busy worker of its model, and reads the answer."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

import aiohttp

from slackwater.app.directory import Directory
from slackwater.app.meter import Meter
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.results import Delta, Usage
from slackwater.protocol.internal import CONTENT_TYPE, GENERATE_PATH, Call, FrameReader, encode_call
from slackwater.store.types import Key, Worker

log = logging.getLogger(__name__)

Deltas = AsyncGenerator[list[Delta], None]
"""An answer, in the groups in which its deltas arrived. Closing it frees the worker's slot."""

_KEEP_ALIVE_S = 600.0
_CONNECT_S = 5.0
_PROBE = aiohttp.ClientTimeout(total=2.0)


def worker_session(token: str) -> aiohttp.ClientSession:
    """Workers decide what they have room for, so the pool has no limit. Proxy variables are not read."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        headers={"Authorization": f"Bearer {token}", "Content-Type": CONTENT_TYPE},
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )


class Dispatcher:
    def __init__(self, session: aiohttp.ClientSession, directory: Directory, meter: Meter) -> None:
        self._session = session
        self._directory = directory
        self._meter = meter
        self._in_flight: Counter[str] = Counter()
        self.cpu_calls = 0
        """Calls in flight on workers that compute on a CPU, which whatever else runs here would slow down."""

    def generate(
        self, key: Key, model: str, requests: Sequence[GenerateRequest], *, stream: bool, reject_if_busy: bool
    ) -> Deltas:
        """One answer to all of `requests`, with their choices numbered in a row and their usage summed."""
        calls = [Call(request, Tier.SYNC, key.account, reject_if_busy, stream) for request in requests]
        answers = [self._answer(key, model, call) for call in calls]
        return answers[0] if len(answers) == 1 else _merged(answers, requests[0].sampling.n)

    async def can_answer(self, model: str) -> bool:
        """A killed worker stays registered until its lease ends, so the workers themselves are asked."""
        for worker in self._untried(model, set()):
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.head(worker.url, timeout=_PROBE):
                    return True
        return False

    def _untried(self, model: str, tried: set[str]) -> list[Worker]:
        return [worker for worker in self._directory.workers if worker.model == model and worker.id not in tried]

    async def _answer(self, key: Key, model: str, call: Call) -> Deltas:
        body = encode_call(call)
        tried: set[str] = set()
        while True:
            worker = await self._least_busy(model, tried)
            tried.add(worker.id)
            self._add_in_flight(worker, 1)
            try:
                if response := await self._post(worker, body):
                    async with response, aclosing(_read(worker, response)) as answer:
                        async for deltas in answer:
                            if usage := deltas[-1].usage:
                                self._meter.count(key, model, usage)
                            yield deltas
                    return
            finally:
                self._add_in_flight(worker, -1)

    async def _least_busy(self, model: str, tried: set[str]) -> Worker:
        if not self._untried(model, tried):
            await self._directory.refresh()
        if workers := self._untried(model, tried):
            return min(workers, key=lambda worker: self._in_flight[worker.id])
        raise RequestError(Kind.NO_CAPACITY, f"No worker for {model} is up; try again, or queue the request.")

    async def _post(self, worker: Worker, body: bytes) -> aiohttp.ClientResponse | None:
        """None if the worker did not take the call, which leaves it free for another."""
        try:
            response = await self._session.post(worker.url + GENERATE_PATH, data=body, allow_redirects=False)
        except aiohttp.ClientError as error:
            log.warning("Worker %s cannot be reached: %s", worker.name, type(error).__name__)
            return None
        if response.status == 200:
            return response
        log.warning("Worker %s refused a call with status %d.", worker.name, response.status)
        response.close()
        return None

    def _add_in_flight(self, worker: Worker, change: int) -> None:
        self._in_flight[worker.id] += change
        if not self._in_flight[worker.id]:
            del self._in_flight[worker.id]
        if worker.device.kind == "cpu":
            self.cpu_calls += change


async def _read(worker: Worker, response: aiohttp.ClientResponse) -> Deltas:
    frames = FrameReader()
    try:
        while data := await response.content.readany():
            events = frames.feed(data)
            if deltas := [event for event in events if isinstance(event, Delta)]:
                yield deltas
                if deltas[-1].usage:
                    return
            if events and isinstance(events[-1], Failure):
                raise RequestError.of(events[-1])
    except aiohttp.ClientError as error:
        log.warning("Worker %s broke off an answer: %s", worker.name, type(error).__name__)
    raise RequestError(Kind.ENGINE_DIED, "The worker stopped before it finished the answer; try again.")


async def _merged(answers: list[Deltas], n: int) -> Deltas:
    """Nothing is passed on until every answer has begun, so that one bad prompt still gets an error status."""
    arrivals: asyncio.Queue[tuple[int, list[Delta] | Exception]] = asyncio.Queue()

    async def pump(number: int, answer: Deltas) -> None:
        try:
            async with aclosing(answer):
                async for deltas in answer:
                    arrivals.put_nowait((number, deltas))
        except Exception as error:
            arrivals.put_nowait((number, error))

    pumps = [asyncio.create_task(pump(number, answer)) for number, answer in enumerate(answers)]
    silent, running = set(range(len(answers))), len(answers)
    total = Usage()
    held: list[Delta] = []
    try:
        while running:
            number, arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            silent.discard(number)
            for delta in arrival:
                if delta.usage:
                    total, running = total + delta.usage, running - 1
                held.append(replace(delta, index=number * n + delta.index, usage=None if running else total))
            if not silent:
                yield held
                held = []
    finally:
        for task in pumps:
            task.cancel()

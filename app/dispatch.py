"""Sends a sync request to a worker of its model, or to another if that one fails, and reads the answer."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

import aiohttp

from slackwater.app.directory import Directory
from slackwater.app.replicas import Replicas
from slackwater.app.routing import Preference, choose
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.protocol import internal
from slackwater.protocol.errors import OR_QUEUE_IT
from slackwater.protocol.internal import Call, FrameReader, encode_call
from slackwater.store.types import Worker

log = logging.getLogger(__name__)

Deltas = AsyncGenerator[list[Delta], None]
"""An answer, in the groups in which its deltas arrived. Closing it frees the worker's slot."""

SILENT_S = 5 * internal.KEEP_ALIVE_S
_IDLE_CONNECTION_S = 600.0
_CONNECT_S = 3.0
_PROBE = aiohttp.ClientTimeout(total=2.0)
_MOST_DEATHS = 2
"""Workers that may die under one request. The request may be the cause, and must not take down every replica."""


class _NotTaken(Exception):
    """The worker never began on the call."""


def worker_session(token: str) -> aiohttp.ClientSession:
    """Workers decide what they have room for, so the pool has no limit. Proxy variables are not read."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S, sock_read=SILENT_S),
        headers={"Authorization": f"Bearer {token}", "Content-Type": internal.CONTENT_TYPE},
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )


class Dispatcher:
    def __init__(self, session: aiohttp.ClientSession, directory: Directory, replicas: Replicas) -> None:
        self._session = session
        self._directory = directory
        self._replicas = replicas

    def generate(self, model: str, calls: Sequence[Call[Request]], affinity: str | None) -> Deltas:
        """One answer to all of `calls`, with their choices numbered in a row and their usage summed."""
        answers = [self._answer(model, call, Preference.of(call.account, affinity, call.request)) for call in calls]
        return answers[0] if len(answers) == 1 else _merged(answers, calls[0].request.choices)

    async def can_answer(self, model: str) -> bool:
        """A killed worker stays registered until its lease ends, so the workers themselves are asked."""
        tried: set[str] = set()
        while workers := self._replicas.candidates(model, tried):
            tried.add(workers[0].id)
            try:
                async with self._session.head(workers[0].url, timeout=_PROBE) as response:
                    if response.status != internal.DRAINING:
                        return True
            except (aiohttp.ClientError, TimeoutError):
                self._replicas.suspect(workers[0])
        return False

    async def _answer(self, model: str, call: Call[Request], preference: Preference) -> Deltas:
        """Until the first token has been passed on, a worker that is gone, full or dying is replaced by the next."""
        body = encode_call(call)
        tried: set[str] = set()
        refusal: RequestError | None = None
        deaths, begun = 0, False
        while deaths < _MOST_DEATHS and (
            worker := await self._next(model, call.tier, tried, preference, look=refusal is None)
        ):
            tried.add(worker.id)
            try:
                async with aclosing(self._call(worker, call.tier, call.path, body)) as answer:
                    async for deltas in answer:
                        begun = True
                        yield deltas
                return
            except _NotTaken:
                continue
            except RequestError as error:
                if begun or error.failure.kind not in (Kind.NO_CAPACITY, Kind.ENGINE_DIED):
                    raise
                refusal, deaths = error, deaths + (error.failure.kind is Kind.ENGINE_DIED)
        raise refusal or RequestError(Kind.NO_CAPACITY, f"No worker for {model} is up; try again, {OR_QUEUE_IT}.")

    async def _next(
        self, model: str, tier: Tier, tried: set[str], preference: Preference, *, look: bool
    ) -> Worker | None:
        """With `look`, the store is asked for new workers before giving up."""
        workers = self._replicas.candidates(model, tried)
        if look and not workers:
            await self._directory.refresh()
            workers = self._replicas.candidates(model, tried)
        if tier is Tier.FLEX:  # Behind a closed gate it would wait for as long as the other program runs.
            workers = [worker for worker in workers if not worker.gate_closed] or workers
        loads = {worker.id: self._replicas.load(worker, tier) for worker in workers}
        return choose(workers, loads, preference) if workers else None

    async def _call(self, worker: Worker, tier: Tier, path: str, body: bytes) -> Deltas:
        with self._replicas.calling(worker, tier):
            async with await self._post(worker, tier, path, body) as response:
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
        self._replicas.suspect(worker)
        raise RequestError(Kind.ENGINE_DIED, "The worker stopped before it finished the answer; try again.")

    async def _post(self, worker: Worker, tier: Tier, path: str, body: bytes) -> aiohttp.ClientResponse:
        try:
            response = await self._session.post(worker.url + path, data=body, allow_redirects=False)
        except aiohttp.ClientError as error:
            log.warning("Worker %s cannot be reached at %s: %s", worker.name, worker.url, type(error).__name__)
        else:
            if response.status == 200:
                self._replicas.heard_load(worker, tier, int(response.headers.get(internal.LOAD_HEADER, 0)))
                return response
            if response.status != internal.DRAINING:
                log.warning("Worker %s refused a call with status %d.", worker.name, response.status)
            response.close()
        self._replicas.suspect(worker)
        raise _NotTaken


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

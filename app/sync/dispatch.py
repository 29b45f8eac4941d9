"""Sends a sync request to a worker of its model, or to another if that one fails, and reads the answer."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, closing
from functools import partial

import msgspec

from slackwater.app.directory import Directory
from slackwater.app.sync.cold_start import ColdStarts
from slackwater.app.sync.replicas import ReplicaTracker
from slackwater.app.sync.routing import RoutingKey, choose_replica
from slackwater.app.sync.turns import PromptTurns
from slackwater.app.sync.worker_call import WorkerCall
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.results import Delta
from slackwater.protocol import internal
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.protocol.common.http_client import HttpClient, HttpError, Response
from slackwater.protocol.common.token_estimate import estimate_prompt_tokens
from slackwater.protocol.internal import Call, LiveRequest, encode_call
from slackwater.store.types import Worker

log = logging.getLogger(__name__)

Deltas = AsyncGenerator[list[Delta], None]
"""An answer, in the groups in which its deltas arrived. Closing it frees the worker's slot."""

READ_TIMEOUT_S = 5 * internal.KEEP_ALIVE_S
_IDLE_CONNECTION_S = 600.0
_CONNECT_S = 3.0
_PROBE_S = 2.0
_LONG_PROMPT_TOKENS = 256
"""A prompt that seems shorter is not counted as load on its prefill replica, which it is unlikely to reach."""
_MAX_WORKER_DEATHS = 2
"""How many workers may die serving one request. The request may be the cause, and must not kill every replica."""


class _NotAccepted(Exception):
    """The worker never started the call, so another worker can safely take it."""


def worker_client(token: str) -> HttpClient:
    headers = {"authorization": f"Bearer {token}", "content-type": internal.CONTENT_TYPE}
    return HttpClient(headers, connect_s=_CONNECT_S, idle_s=_IDLE_CONNECTION_S)


class Dispatcher:
    def __init__(
        self, client: HttpClient, directory: Directory, replicas: ReplicaTracker, cold_starts: ColdStarts
    ) -> None:
        self._client = client
        self._directory = directory
        self._replicas = replicas
        self._cold_starts = cold_starts

    def generate(
        self, model: str, calls: Sequence[Call[LiveRequest]], affinity: str | None, accepted: list[WorkerCall]
    ) -> Deltas:
        """One stream for all of `calls`, with their choices numbered consecutively and their usage summed.

        Each call that a worker accepts is added to `accepted`, which has the usage if the stream is not read whole.
        """
        prompts = [
            partial(self._answer, model, call, RoutingKey.of(call.account, affinity, call.request), accepted)
            for call in calls
        ]
        return prompts[0]() if len(prompts) == 1 else PromptTurns(prompts, calls[0].request.choices).answer()

    async def can_answer(self, model: str) -> bool:
        """A killed worker stays registered until its lease ends, so the workers themselves are asked."""
        tried: set[str] = set()
        while workers := self._replicas.candidates(model, tried):
            tried.add(workers[0].id)
            try:
                async with asyncio.timeout(_PROBE_S):
                    with closing(await self._client.request(workers[0].url, None, _PROBE_S)) as response:
                        if response.status != internal.DRAINING:
                            return True
            except (HttpError, TimeoutError):
                self._replicas.mark_suspect(workers[0])
        return False

    async def _answer(
        self, model: str, call: Call[LiveRequest], routing_key: RoutingKey, accepted: list[WorkerCall]
    ) -> Deltas:
        """Fail over to the next worker if one is gone, full or dies, as long as no token has been passed on."""
        tried: set[str] = set()
        last_error: RequestError | None = None
        deaths, begun = 0, False
        while deaths < _MAX_WORKER_DEATHS:
            if not (worker := await self._next(model, call.tier, tried, routing_key, refresh=last_error is None)):
                is_full = last_error is not None and last_error.failure.kind is Kind.NO_CAPACITY
                has_worker = partial(self._replicas.candidates, model, tried)
                if is_full or not await self._cold_starts.wait(model, call, has_worker):
                    break
                continue
            tried.add(worker.id)
            prefill = self._prefill_replica(worker, call, routing_key)
            body = encode_call(msgspec.structs.replace(call, prefill_url=prefill.url) if prefill else call)
            try:
                with ExitStack() as prefill_load:
                    if prefill and estimate_prompt_tokens([call.request]) >= _LONG_PROMPT_TOKENS:
                        prefill_load.enter_context(self._replicas.calling(prefill, call.tier))
                    async with aclosing(self._call(worker, call, body, accepted)) as answer:
                        async for deltas in answer:
                            if not begun:
                                prefill_load.close()
                            begun = True
                            yield deltas
                return
            except _NotAccepted:
                continue
            except RequestError as error:
                if begun or error.failure.kind not in (Kind.NO_CAPACITY, Kind.ENGINE_DIED):
                    raise
                last_error, deaths = error, deaths + (error.failure.kind is Kind.ENGINE_DIED)
        raise last_error or RequestError(Kind.NO_CAPACITY, f"No worker for {model} is up; try again, {OR_QUEUE_IT}.")

    async def _next(
        self, model: str, tier: Tier, tried: set[str], routing_key: RoutingKey, *, refresh: bool
    ) -> Worker | None:
        """Choose a worker that has not been tried. With `refresh`, ask the store for new workers before giving up."""
        workers = self._replicas.candidates(model, tried)
        if refresh and not workers:
            await self._directory.refresh()
            workers = self._replicas.candidates(model, tried)
        if tier is Tier.FLEX:  # Behind a closed gate, a flex request would wait until the other program ends.
            workers = [worker for worker in workers if not worker.gate_closed] or workers
        else:  # A prefill replica answers a live request itself only when no other replica can.
            workers = [worker for worker in workers if worker.role != "prefill"] or workers
        return self._choose(workers, tier, routing_key)

    def _prefill_replica(self, decoder: Worker, call: Call[LiveRequest], routing_key: RoutingKey) -> Worker | None:
        """Only the decoder knows a prompt's tokens and which of them it has cached, so it decides whether to ask."""
        request = call.request
        if decoder.role != "decode" or call.tier is not Tier.SYNC or not isinstance(request, GenerateRequest):
            return None
        workers = [each for each in self._replicas.candidates(decoder.model) if each.role == "prefill" and each.live]
        return None if request.images else self._choose(workers, call.tier, routing_key)

    def _choose(self, workers: Sequence[Worker], tier: Tier, routing_key: RoutingKey) -> Worker | None:
        if len(workers) < 2:
            return workers[0] if workers else None
        loads = {worker.id: self._replicas.load(worker, tier) for worker in workers}
        return choose_replica(workers, loads, routing_key)

    async def _call(self, worker: Worker, call: Call[LiveRequest], body: bytes, accepted: list[WorkerCall]) -> Deltas:
        with self._replicas.calling(worker, call.tier):
            response = await self._post(worker, call.tier, call.path, body)
            accepted.append(answer := WorkerCall(self._client, worker.url, call.request, response))
            try:
                while events := await answer.read():
                    if deltas := [event for event in events if isinstance(event, Delta)]:
                        yield deltas
                        if deltas[-1].usage:
                            return
                    if isinstance(events[-1], Failure):
                        raise RequestError.of(events[-1])
            except HttpError as error:
                log.warning("Worker %s disconnected in the middle of a response: %s", worker.name, type(error).__name__)
            finally:
                answer.close()
        self._replicas.mark_suspect(worker)
        raise RequestError(Kind.ENGINE_DIED, "The worker stopped before it finished the answer; try again.")

    async def _post(self, worker: Worker, tier: Tier, path: str, body: bytes) -> Response:
        try:
            response = await self._client.request(worker.url + path, body, READ_TIMEOUT_S)
        except HttpError as error:
            log.warning("Worker %s cannot be reached at %s: %s", worker.name, worker.url, type(error).__name__)
        else:
            if response.status == 200:
                self._replicas.record_load(worker, tier, int(response.headers.get(internal.LOAD_HEADER.encode(), 0)))
                return response
            if response.status == 404 and path == internal.TOKENIZER_PATH:
                response.close()
                raise RequestError(Kind.NO_CAPACITY, "This model's workers are too old for this route; upgrade them.")
            if response.status != internal.DRAINING:
                log.warning("Worker %s refused a call with status %d.", worker.name, response.status)
            response.close()
        self._replicas.mark_suspect(worker)
        raise _NotAccepted

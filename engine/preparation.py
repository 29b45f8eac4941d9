"""Preprocesses images in threads, so that no step waits for one request's preparation."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import Tier
from slackwater.engine.execution.request_state import TileState
from slackwater.engine.inputs import GenerationRequest

_QUEUED_NICENESS = 10

Prepare = Callable[[GenerationRequest], list[TileState]]
"""Raises `RequestError` for an image that cannot be used."""


class Preparation:
    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._for_sync: dict[bytes, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(4, "prepare-sync"))
        """By account, so that one account's large images keep no other's request waiting."""
        self._for_queued = ThreadPoolExecutor(1, "prepare-queued", _lower_thread_priority)
        self.pending: dict[int, tuple[GenerationRequest, Future[list[TileState]]]] = {}

    def start(self, request: GenerationRequest) -> None:
        threads = self._for_sync[request.cache_salt] if request.tier is Tier.SYNC else self._for_queued
        self.pending[request.id] = request, threads.submit(self._prepare, request)

    def cancel(self, request_id: int) -> None:
        if request_id in self.pending:
            self.pending.pop(request_id)[1].cancel()

    @property
    def has_sync_ready(self) -> bool:
        return any(request.tier is Tier.SYNC and future.done() for request, future in self.pending.values())

    @property
    def has_live(self) -> bool:
        return any(request.tier is not Tier.BATCH for request, _ in self.pending.values())

    def take_finished(self) -> list[tuple[GenerationRequest, list[TileState] | Failure]]:
        finished = [(request, _outcome(future)) for request, future in self.pending.values() if future.done()]
        for request, _ in finished:
            del self.pending[request.id]
        if self._for_sync:
            for account in self._for_sync.keys() - {request.cache_salt for request, _ in self.pending.values()}:
                self._for_sync.pop(account).shutdown(wait=False)
        return finished


def _outcome(future: Future[list[TileState]]) -> list[TileState] | Failure:
    try:
        return future.result()
    except RequestError as error:
        return error.failure
    except Exception as error:  # Such as MemoryError. One request caused it, so it must not end the engine.
        return Failure(Kind.INTERNAL, f"An image could not be prepared ({type(error).__name__}).")


def _lower_thread_priority() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(os.nice(0), _QUEUED_NICENESS))

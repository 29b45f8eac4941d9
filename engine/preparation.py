"""What some sequences need before their first step, made in threads so that no other sequence waits for it."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.engine.scheduling.sequence import Sequence

_QUEUED_NICENESS = 10


class Preparation:
    def __init__(self, prepare: Callable[[Sequence], None]) -> None:
        """`prepare` compiles a sequence's grammar and cuts its pictures, or raises `RequestError`."""
        self._prepare = prepare
        self._for_sync = ThreadPoolExecutor(4, "prepare-sync")
        self._for_queued = ThreadPoolExecutor(1, "prepare-queued", _stand_back)
        self.pending: dict[Sequence, Future[None]] = {}

    def start(self, sequence: Sequence) -> None:
        self.pending[sequence] = (self._for_sync if sequence.sync else self._for_queued).submit(self._prepare, sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.pending.pop(sequence).cancel()

    @property
    def has_sync_ready(self) -> bool:
        return any(sequence.sync and future.done() for sequence, future in self.pending.items())

    def take_finished(self) -> list[tuple[Sequence, Failure | None]]:
        finished: list[tuple[Sequence, Failure | None]] = []
        for sequence in [sequence for sequence, future in self.pending.items() if future.done()]:
            try:
                self.pending.pop(sequence).result()
                finished.append((sequence, None))
            except RequestError as error:
                finished.append((sequence, error.failure))
            except Exception as error:  # Such as MemoryError. It is one request's, and must not end the engine.
                failure = Failure(
                    Kind.INTERNAL, f"An image or a schema could not be prepared ({type(error).__name__})."
                )
                finished.append((sequence, failure))
        return finished


def _stand_back() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(os.nice(0), _QUEUED_NICENESS))

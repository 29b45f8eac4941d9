"""The items that a worker has leased, from their claim until the store has been told how they ended."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.logs import request_id
from slackwater.core.requests import Tier
from slackwater.core.results import collect_output
from slackwater.store.queue.work import work_of
from slackwater.store.types import ClaimedItem, Lease, Outcome
from slackwater.workers.backends.interface import Backend
from slackwater.workers.validation import OutputValidator

log = logging.getLogger(__name__)

_UNAVAILABLE_WAIT_S = 5.0
"""How long an item keeps its slot after the worker could not run it, so that it is not claimed again at once."""
_INTERNAL = Failure(Kind.INTERNAL, "The worker failed while running this request; its log has the cause.")


class HeldItems:
    """A lease is in exactly one of `waiting`, `running`, `finished`, `crashed` and `to_give_back`.

    It leaves the last three only after its write commits, and the store's fence makes repeating a write safe.
    """

    def __init__(self, backend: Backend, on_finished: Callable[[], None], on_engine_died: Callable[[], None]) -> None:
        self.waiting: dict[Lease, ClaimedItem] = {}
        self.running: dict[Lease, ClaimedItem] = {}
        self.finished: dict[Lease, Outcome] = {}
        self.crashed: set[Lease] = set()
        self.to_give_back: set[Lease] = set()
        self.running_sequences = 0
        """An item has one sequence for each choice that it asks for."""
        self.finished_work = 0.0
        """The work of every item that has succeeded here."""
        self._backend = backend
        self._validator = OutputValidator()
        self._on_finished = on_finished
        self._on_engine_died = on_engine_died
        self._tasks: dict[Lease, asyncio.Task[None]] = {}

    @property
    def next_waiting(self) -> ClaimedItem | None:
        return next(iter(self.waiting.values()), None)

    @property
    def running_alone(self) -> bool:
        return len(self.running) == 1 and next(iter(self.running.values())).alone

    def leases(self) -> set[Lease]:
        return {*self.waiting, *self.running, *self.finished, *self.crashed, *self.to_give_back}

    def start(self, item: ClaimedItem) -> None:
        self.running[item.lease] = self.waiting.pop(item.lease)
        self.running_sequences += item.request.choices
        self._tasks[item.lease] = task = asyncio.create_task(self._run(item))
        task.add_done_callback(lambda _: self._tasks.pop(item.lease))

    def drop(self, lease: Lease) -> None:
        """Stop an item, and write nothing about it."""
        self.waiting.pop(lease, None)
        if self._stop_counting(lease):
            self._tasks[lease].cancel()

    def give_back(self, leases: Iterable[Lease]) -> None:
        for lease in list(leases):
            self.drop(lease)
            self.to_give_back.add(lease)

    def record_crash(self, *, paused: bool) -> None:
        """Stop the running items, and count the engine's death against each that may have caused it.

        An item that ran alone had steps of its own, so a death during live work was not its doing. Any other may have
        been piggybacked on that live step. It is charged, which can make it run alone but cannot fail it.
        """
        live_work = self._backend.status().live_work
        for lease, item in list(self.running.items()):
            self.drop(lease)
            (self.to_give_back if paused or (item.alone and live_work) else self.crashed).add(lease)

    async def stop_all(self) -> None:
        for lease in list(self.running):
            self.drop(lease)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _run(self, item: ClaimedItem) -> None:
        request_id.set(item.request_id)
        outcome: Outcome
        try:
            stream = self._backend.generate(item.request, Tier.BATCH, item.account, alone=item.alone)
            async with aclosing(self._validator.validated(item.request, item.account, stream)) as deltas:
                outcome = collect_output([delta async for delta in deltas])
        except RequestError as error:
            outcome = error.failure
        except Exception:
            log.exception("A queued request failed.")
            outcome = _INTERNAL
        if isinstance(outcome, Failure) and outcome.kind is Kind.ENGINE_DIED:
            self._on_engine_died()
        elif isinstance(outcome, Failure) and outcome.kind is Kind.UNAVAILABLE:
            log.warning("A queued request goes back to the queue. %s", outcome.message)
            await asyncio.sleep(_UNAVAILABLE_WAIT_S)
            self.give_back([item.lease])
        elif self._stop_counting(item.lease):
            self.finished[item.lease] = outcome
            if not isinstance(outcome, Failure):
                self.finished_work += work_of(outcome.usage, 1)
            self._on_finished()

    def _stop_counting(self, lease: Lease) -> bool:
        """Take an item out of `running`. False if it was not there."""
        if item := self.running.pop(lease, None):
            self.running_sequences -= item.request.choices
        return item is not None

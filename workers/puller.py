"""Moves queued items from the store through the backend and back.

A held lease is in exactly one place: waiting here, running in the backend, or ended (finished, crashed or to be given
back) and not yet written. One loop makes every store call, one at a time, so a heartbeat never races a claim or a
write. An ended lease is forgotten only after its write commits, and the store's fence makes repeating a write safe.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import replace

from slackwater.core.errors import Failure, Kind, RequestError, SlackwaterError
from slackwater.core.logs import request_id
from slackwater.core.requests import Tier
from slackwater.core.results import collect_output
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import ClaimedItem, Lease, Outcome, Worker
from slackwater.workers.backends.interface import Backend
from slackwater.workers.controls import BackendControls

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
"""Controls and cancellations arrive with the heartbeat, so it runs far more often than the lease needs."""
CLAIM_EVERY_S = 2.0
"""How often to try a claim when the doorbell has not rung."""
LINGER_S = 0.02
"""How long a result waits for others to share its transaction."""
SHARE_S = 0.25
"""How long an idle worker that took its share of new work leaves the rest for the others."""
RESERVE_S = 2.0
"""Items that have waited this long for a slot here go back, where another worker may have one now."""
STALL_S = 60.0
"""Items that have made no progress for this long go back, where another worker may have room for them."""
SHUTDOWN_WAIT_S = 5.0
"""How long a worker that is stopping waits for a store that is down."""

_INTERNAL = Failure(Kind.INTERNAL, "The worker failed while running this request; its log has the cause.")


class Superseded(SlackwaterError):
    pass


class Puller:
    def __init__(
        self, store: Store, worker: Worker, backend: Backend, controls: BackendControls, on_drain: Callable[[], None]
    ) -> None:
        self._store = store
        self._worker = worker
        self._backend = backend
        self._controls = controls
        self._on_drain = on_drain

        self.finished_items = 0
        self._waiting: dict[Lease, ClaimedItem] = {}
        self._running: dict[Lease, tuple[ClaimedItem, asyncio.Task[None]]] = {}
        self._finished: dict[Lease, Outcome] = {}
        self._crashed: set[Lease] = set()
        self._to_give_back: set[Lease] = set()

        self._wake = asyncio.Event()
        self._stopping = False
        self._engine_died = False
        self._store_down = False
        self._heartbeat_at = 0.0
        self._claim_at = 0.0
        self._progress_at = time.monotonic()
        self._queued_tokens = backend.status().queued_tokens
        self._stalled = False
        self._started_at = 0.0
        self._prefetches = True
        self._found_nothing = True
        self._sharing_until = 0.0

    @property
    def has_items(self) -> bool:
        return bool(self._running)

    def ring(self) -> None:
        """There may be something to claim."""
        self._claim_at = 0.0
        self._wake.set()

    def drain(self) -> None:
        """Give everything back and claim no more, but stay registered."""
        self._worker, self._heartbeat_at = replace(self._worker, draining=True), 0.0
        self._give_back([*self._running, *self._waiting])
        self._wake.set()

    def stop(self, *, engine_died: bool = False) -> None:
        """Make `run` write what it has, give back the rest, and return."""
        self._stopping = True
        self._engine_died |= engine_died
        self._wake.set()

    async def run(self) -> None:
        try:
            while not self._stopping:
                self._wake.clear()
                await self._tick()
                now = time.monotonic()
                due = min(self._heartbeat_at, self._sharing_until) if self._sharing_until > now else self._heartbeat_at
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(due - now, 0)):
                        await self._wake.wait()
                if self._finished and self._running:
                    await asyncio.sleep(LINGER_S)
        finally:
            self._stopping = True
            await self._shut_down()

    async def _tick(self) -> None:
        try:
            if time.monotonic() >= self._heartbeat_at:
                self._heartbeat_at = time.monotonic() + min(HEARTBEAT_S, self._worker.lease_s / 4)
                await self._check_progress()
                await self._heartbeat()
            self._start_waiting()
            await self._write()
            await self._claim()
        except StoreUnavailable as error:
            if not self._store_down:
                log.warning("The database is unavailable, so results are kept until it is back: %s", error.__cause__)
            self._store_down = True
            await asyncio.sleep(HEARTBEAT_S)

    async def _heartbeat(self) -> None:
        if not self._backend.status().healthy:
            return
        held = {*self._waiting, *self._running, *self._finished, *self._crashed, *self._to_give_back}
        worker = replace(self._worker, gate_closed=self._controls.gate_closed)
        heartbeat = await asyncio.to_thread(self._store.workers.heartbeat, worker, held)
        if self._store_down:
            log.info("The database is back.")
            self._store_down = False
        if heartbeat.superseded:
            raise Superseded(f"Another worker has taken the name {self._worker.name}.")
        if heartbeat.draining:
            self._on_drain()
        if heartbeat.controls != self._controls.requested:
            self._controls.set_requested(heartbeat.controls)
            self._claim_at = 0.0
        for lease in heartbeat.revoked:
            self._drop(lease)

    async def _write(self) -> None:
        queue = self._store.queue
        if finished := dict(self._finished):
            await asyncio.to_thread(queue.complete, finished)
            for lease in finished:
                del self._finished[lease]
        for leases, release in ((self._crashed, queue.report_crash), (self._to_give_back, queue.give_back)):
            if released := set(leases):
                await asyncio.to_thread(release, released)
                leases.difference_update(released)

    async def _claim(self) -> None:
        if self._waiting or time.monotonic() < max(self._claim_at, self._sharing_until) or not self._may_start():
            return
        room = self._max_held() - len(self._running)
        if room < 1:
            return
        # Set first, so that a ring during the claim is not lost.
        self._claim_at = time.monotonic() + CLAIM_EVERY_S
        share = room
        if self._found_nothing and not self._running:
            # New work wakes every idle replica. The quickest must not take a small batch whole while the others idle.
            share = await asyncio.to_thread(self._store.workers.fair_share, self._worker, room)
        items = await asyncio.to_thread(self._store.queue.claim, self._worker, share)
        self._found_nothing = not items
        if self._worker.draining:
            self._give_back(item.lease for item in items)
        elif items:
            self._started_at = time.monotonic()
            if not self._running:
                self._progress_at = self._started_at
            if share < room:
                self._sharing_until = self._started_at + SHARE_S
            self._waiting = {item.lease: item for item in items}
            self._start_waiting()
            self.ring()

    def _may_start(self) -> bool:
        if self._stopping or self._worker.draining or self._controls.effective.paused:
            return False
        status = self._backend.status()
        return status.healthy and not status.unreachable and not self._running_alone()

    def _running_alone(self) -> bool:
        return len(self._running) == 1 and any(item.alone for item, _ in self._running.values())

    def _max_held(self) -> int:
        """The backend's slots, and some prefetched items that refill them while the next claim is under way."""
        most = 1 if self._stalled else self._backend.slots + self._prefetches * max(self._backend.slots // 4, 1)
        cap = self._controls.effective.max_queued
        return most if cap is None else min(most, cap)

    def _start_waiting(self) -> None:
        """Start in one go all that fit, so that they reach the engine together."""
        if not self._waiting or not self._may_start():
            return
        most = min(self._backend.slots, self._max_held())
        for lease, item in list(self._waiting.items()):
            if len(self._running) >= (min(most, 1) if item.alone else most):
                return
            self._running[lease] = self._waiting.pop(lease), asyncio.create_task(self._run_item(item))
            self._started_at = time.monotonic()
            if item.alone:
                return

    async def _run_item(self, item: ClaimedItem) -> None:
        request_id.set(item.request_id)
        outcome: Outcome
        try:
            async with aclosing(self._backend.generate(item.request, Tier.BATCH, item.account)) as deltas:
                outcome = collect_output([delta async for delta in deltas])
        except RequestError as error:
            outcome = error.failure
        except Exception:
            log.exception("A queued request failed.")
            outcome = _INTERNAL
        if self._running.pop(item.lease, None) is None:
            return
        if isinstance(outcome, Failure) and outcome.kind is Kind.ENGINE_DIED:
            self._record_crash([item.lease])
            self.stop(engine_died=True)
        else:
            self._finished[item.lease] = outcome
            self.finished_items += 1
            self._progress_at, self._stalled, self._prefetches = time.monotonic(), False, True
            self._start_waiting()
            self._wake.set()

    async def _check_progress(self) -> None:
        now, status = time.monotonic(), self._backend.status()
        # An item that must run alone waits here for the others to finish, or it would never get its turn.
        if self._waiting and now - self._started_at >= RESERVE_S and not next(iter(self._waiting.values())).alone:
            self._give_back(list(self._waiting))
            self._prefetches = False
        if status.queued_tokens != self._queued_tokens:
            self._queued_tokens, self._progress_at, self._stalled = status.queued_tokens, now, False
        elif status.stuck:
            return  # One of the items may have hung the engine. Given back, it would escape the blame and hang another.
        elif (self._running or self._waiting) and now - self._progress_at >= STALL_S:
            self._progress_at = now
            live = await asyncio.to_thread(self._store.workers.live)
            if not any(other.model == self._worker.model and other.id != self._worker.id for other in live):
                return  # No other worker could run the items, and here they keep their tokens.
            held = [*self._running, *self._waiting]
            # Starved by sync traffic, the oldest item stays: the engine can only give `min_share` to work that it has.
            controls = self._controls.effective
            starved = bool(self._running) and not controls.paused and not (status.unreachable or status.refusing)
            self._give_back(held[1:] if starved and controls.min_share > 0 else held)
            self._stalled, self._claim_at = starved, now + CLAIM_EVERY_S

    def _record_crash(self, leases: Iterable[Lease]) -> None:
        """Count the engine's death against these items, unless they were paused and so cannot have caused it."""
        (self._to_give_back if self._controls.effective.paused else self._crashed).update(leases)

    def _give_back(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._drop(lease)
            self._to_give_back.add(lease)

    def _drop(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        if running := self._running.pop(lease, None):
            running[1].cancel()

    async def _shut_down(self) -> None:
        tasks = [task for _, task in self._running.values()]
        if self._engine_died:
            self._record_crash(self._running)
        for lease in list(self._running):
            self._drop(lease)
        await asyncio.gather(*tasks, return_exceptions=True)
        deadline = time.monotonic() + SHUTDOWN_WAIT_S
        while time.monotonic() < deadline:
            try:
                await self._write()
                # Leaving gives back everything else, with no attempt spent.
                return await asyncio.to_thread(self._store.workers.deregister, self._worker)
            except StoreUnavailable:
                await asyncio.sleep(HEARTBEAT_S)
        log.warning("The database is unavailable, so this worker's items will run again once their lease ends.")

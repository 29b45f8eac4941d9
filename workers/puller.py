"""Claims as much queued work as the backend has room for, starts it, and writes how it ended.

One loop makes the claims and the writes, one at a time. Room is counted in sequences, not in items.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import Heartbeat, Worker
from slackwater.workers.backends.interface import Backend
from slackwater.workers.controls import BackendControls
from slackwater.workers.heartbeat import HeartbeatLoop
from slackwater.workers.held_items import HeldItems

log = logging.getLogger(__name__)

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
MAX_FAILING = 256
"""How many sequences that the backend reports as failing a worker holds on top of its usual number."""


class Puller:
    def __init__(
        self, store: Store, worker: Worker, backend: Backend, controls: BackendControls, on_drain: Callable[[], None]
    ) -> None:
        self._store = store
        self._worker = worker
        self._backend = backend
        self._controls = controls
        self._on_drain = on_drain
        self._held = HeldItems(backend, self._on_finished, lambda: self.stop(engine_died=True))
        self._heartbeat = HeartbeatLoop(store, worker, backend, controls, self._held, self._on_heartbeat)

        self.finished_items = 0
        self._wake = asyncio.Event()
        self._stopping = False
        self._draining = False
        self._store_down = False
        self._check_at = 0.0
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
        return bool(self._held.running)

    @property
    def finished_work(self) -> float:
        return self._held.finished_work

    def ring(self) -> None:
        """There may be something to claim."""
        self._claim_at = 0.0
        self._wake.set()

    def drain(self) -> None:
        """Give everything back and claim no more, but stay registered."""
        self._draining = True
        self._heartbeat.announce_drain()
        self._held.give_back([*self._held.running, *self._held.waiting])
        self._wake.set()

    def stop(self, *, engine_died: bool = False) -> None:
        """Make `run` write what it has, give back the rest, and return."""
        if engine_died:
            self._held.record_crash(paused=self._controls.effective.paused)
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        beating = asyncio.create_task(self._heartbeat.run())
        beating.add_done_callback(lambda _: self.stop())
        try:
            while not self._stopping:
                self._wake.clear()
                await self._tick()
                now = time.monotonic()
                due = min(self._check_at, self._sharing_until) if self._sharing_until > now else self._check_at
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(due - now, 0)):
                        await self._wake.wait()
                if self._held.finished and self._held.running:
                    await asyncio.sleep(LINGER_S)
        finally:
            self._heartbeat.stop()
            self._stopping = True
            await self._held.stop_all()
            await asyncio.wait([beating])
            await self._leave()
        beating.result()

    async def _tick(self) -> None:
        try:
            if time.monotonic() >= self._check_at:
                self._check_at = time.monotonic() + self._heartbeat.interval_s
                await self._check_progress()
            self._start_waiting()
            await self._write()
            await self._start_alone()
            await self._claim()
            self._store_down = False
        except StoreUnavailable as error:
            if not self._store_down and self._held.finished:
                log.warning("The database is unavailable, so results are kept until it is back: %s", error.__cause__)
                self._store_down = True
            await asyncio.sleep(self._heartbeat.interval_s)

    def _on_heartbeat(self, reply: Heartbeat) -> None:
        if reply.draining:
            self._on_drain()
        if reply.controls != self._controls.requested:
            self._controls.set_requested(reply.controls)
            self.ring()
        for lease in reply.revoked:
            self._held.drop(lease)
        self._held.give_back(reply.unnamed)
        if reply.revoked or reply.unnamed:
            self._wake.set()

    def _on_finished(self) -> None:
        self.finished_items += 1
        self._progress_at, self._stalled, self._prefetches = time.monotonic(), False, True
        self._start_waiting()
        self._wake.set()

    async def _write(self) -> None:
        queue, held = self._store.queue, self._held
        if finished := dict(held.finished):
            await asyncio.to_thread(queue.complete, finished)
            for lease in finished:
                del held.finished[lease]
            self._claim_at = 0.0  # The items no longer reserve a part of their budgets, which may let others start.
        report_crash = queue.report_rank_loss if held.crashed and self._backend.status().ranks else queue.report_crash
        for leases, release in ((held.crashed, report_crash), (held.to_give_back, queue.give_back)):
            if released := set(leases):
                await asyncio.to_thread(release, released)
                leases.difference_update(released)

    async def _claim(self) -> None:
        held = self._held
        if held.waiting or time.monotonic() < max(self._claim_at, self._sharing_until) or not self._may_start():
            return
        # Prefetched items refill the slots while the next claim is under way.
        if (room := self._room(prefetch=self._prefetches * max(self._backend.slots // 4, 1))) < 1:
            return
        # Set first, so that a ring during the claim is not lost.
        self._claim_at = time.monotonic() + CLAIM_EVERY_S
        share = room
        if self._found_nothing and not held.running:
            # New work wakes every idle replica. The quickest must not take a small batch whole while the others idle.
            share = await asyncio.to_thread(self._store.workers.fair_share, self._worker, room)
        items = await asyncio.to_thread(self._store.queue.claim, self._worker, share)
        self._found_nothing = not items
        if self._draining:
            held.give_back(item.lease for item in items)
        elif items:
            self._started_at = time.monotonic()
            if not held.running:
                self._progress_at = self._started_at
            if share < room:
                self._sharing_until = self._started_at + SHARE_S
            held.waiting = {item.lease: item for item in items}
            self._start_waiting()
            self.ring()

    def _may_start(self) -> bool:
        if self._stopping or self._draining or self._controls.effective.paused:
            return False
        status = self._backend.status()
        return status.healthy and not status.unreachable and not self._held.running_alone

    def _room(self, *, prefetch: int = 0) -> int:
        """How many more sequences fit. Those that keep failing take no room, so that they keep out no other work."""
        failing = self._backend.status().failing_sequences
        most = 1 if self._stalled else self._backend.slots + prefetch + min(failing, MAX_FAILING)
        room, cap = most - self._held.running_sequences, self._controls.effective.max_queued
        return room if cap is None else min(room, cap - len(self._held.running))

    def _start_waiting(self) -> None:
        """Start in one go all that fit, so that they reach the engine together.

        The last may have more sequences than there are free slots. Those wait in the backend, and no slot stays empty.
        """
        if not self._held.waiting or not self._may_start():
            return
        while (item := self._held.next_waiting) and not item.alone and self._room() > 0:
            self._held.start(item)
            self._started_at = time.monotonic()

    async def _start_alone(self) -> None:
        """The store learns which item runs alone before it starts, in case it kills this process.

        Earlier results are stored by then, so no other item can be taken for the cause.
        """
        held, item = self._held, self._held.next_waiting
        if not (item and item.alone) or held.running or held.finished or not self._may_start() or self._room() < 1:
            return
        if not await asyncio.to_thread(self._store.queue.start_alone, item.lease):
            held.drop(item.lease)
            self._wake.set()
        elif item.lease in held.waiting and not self._stopping:
            held.start(item)
            self._started_at = time.monotonic()

    async def _check_progress(self) -> None:
        now, status, held = time.monotonic(), self._backend.status(), self._held
        # An item that must run alone waits here for the others to finish, or it would never get its turn.
        if (item := held.next_waiting) and now - self._started_at >= RESERVE_S and not item.alone:
            held.give_back(held.waiting)
            self._prefetches = False
        if status.queued_tokens != self._queued_tokens:
            self._queued_tokens, self._progress_at, self._stalled = status.queued_tokens, now, False
        elif status.stuck:
            return  # One of the items may have hung the engine. Given back, it would escape the blame and hang another.
        elif status.failing_sequences and not (status.unreachable or status.refusing):
            return  # The backend counts their failures, and another worker would start that count again.
        elif (held.running or held.waiting) and now - self._progress_at >= STALL_S:
            self._progress_at = now
            live = await asyncio.to_thread(self._store.workers.live)
            if not any(other.model == self._worker.model and other.id != self._worker.id for other in live):
                return  # No other worker could run the items, and here they keep their tokens.
            leases = [*held.running, *held.waiting]
            # Starved by sync traffic, the oldest item stays: the engine can only give `min_share` to work that it has.
            controls = self._controls.effective
            starved = bool(held.running) and not controls.paused and not (status.unreachable or status.refusing)
            held.give_back(leases[1:] if starved and controls.min_share > 0 else leases)
            self._stalled, self._claim_at = starved, now + CLAIM_EVERY_S

    async def _leave(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_WAIT_S
        while time.monotonic() < deadline:
            try:
                await self._write()
                # Leaving gives back everything else, with no attempt spent.
                return await asyncio.to_thread(self._store.workers.deregister, self._worker)
            except StoreUnavailable:
                await asyncio.sleep(self._heartbeat.interval_s)
        log.warning("The database is unavailable, so this worker's items will run again once their lease ends.")

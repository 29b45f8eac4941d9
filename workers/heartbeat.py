"""Renews a worker's leases, and brings back its controls and cancellations."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from slackwater.core.errors import SlackwaterError
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import Heartbeat, Worker
from slackwater.workers.backends.interface import Backend
from slackwater.workers.controls import BackendControls
from slackwater.workers.held_items import HeldItems

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
"""Controls and cancellations arrive with the heartbeat, so it runs far more often than the lease needs."""


class Superseded(SlackwaterError):
    pass


class HeartbeatLoop:
    """It has a thread of its own for the store, so that it waits for no claim, write of results or tokenizer.

    Its timer is on the event loop, so a worker whose event loop hangs does lose its leases.
    """

    def __init__(
        self,
        store: Store,
        worker: Worker,
        backend: Backend,
        controls: BackendControls,
        held: HeldItems,
        on_reply: Callable[[Heartbeat], None],
    ) -> None:
        self.interval_s = min(HEARTBEAT_S, worker.lease_s / 4)
        self._store = store
        self._worker = worker
        self._backend = backend
        self._controls = controls
        self._held = held
        self._on_reply = on_reply
        self._wake = asyncio.Event()
        self._stopping = False
        self._store_down = False

    def announce_drain(self) -> None:
        self._worker = replace(self._worker, draining=True)
        self._wake.set()

    def stop(self) -> None:
        """Make `run` return once its call to the store has. A later heartbeat would register the worker again."""
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        thread = ThreadPoolExecutor(1, "heartbeat")
        try:
            while not self._stopping:
                self._wake.clear()
                if self._backend.status().healthy:
                    await self._beat(thread)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.interval_s):
                        await self._wake.wait()
        finally:
            thread.shutdown(wait=False)

    async def _beat(self, thread: ThreadPoolExecutor) -> None:
        # The leases are listed before the store is read, so one that is claimed meanwhile cannot seem revoked.
        worker, leases = replace(self._worker, gate_closed=self._controls.gate_closed), self._held.leases()
        try:
            reply = await asyncio.wrap_future(thread.submit(self._store.workers.heartbeat, worker, leases))
        except StoreUnavailable as error:
            if not self._store_down:
                log.warning("The database is unavailable, so leases cannot be renewed: %s", error.__cause__)
            self._store_down = True
            return
        if self._store_down:
            log.info("The database is back.")
            self._store_down = False
        if reply.superseded:
            raise Superseded(f"Another worker has taken the name {worker.name}.")
        self._on_reply(reply)

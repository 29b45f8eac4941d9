"""Holds a live request for an on-demand model that has no worker yet, and has a loader start one."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable

from slackwater.app.directory import Directory
from slackwater.core.errors import Kind, RequestError
from slackwater.core.on_demand import LoadState, best_status
from slackwater.core.requests import Tier
from slackwater.core.settings import Settings
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.protocol.internal import Call, LiveRequest
from slackwater.store import Store

POLL_S = 0.1
_NOTE_EVERY_S = 1.0
_FIRST_LOAD_S = 15.0
"""The estimate for a model that this device has not loaded yet."""


class NotLoaded(RequestError):
    def __init__(self, kind: Kind, message: str, retry_after_s: int) -> None:
        super().__init__(kind, message)
        self.retry_after_s = retry_after_s


class ColdStarts:
    def __init__(self, settings: Settings, store: Store, directory: Directory) -> None:
        self._settings, self._store, self._directory = settings, store, directory
        self._waiting: Counter[tuple[str, Tier]] = Counter()
        """By account."""
        self._noted_at: dict[tuple[str, Tier], float] = {}

    async def wait(self, model: str, call: Call[LiveRequest], has_worker: Callable[[], object]) -> bool:
        """True once `has_worker`, and False if the model is not on demand. A flex request waits without a limit."""
        place, directory = (call.account, call.tier), self._directory
        limit_s = math.inf if call.tier is Tier.FLEX else self._settings.on_demand_wait_s
        if call.reject_if_busy or self._waiting[place] >= self._settings.max_sync_requests:
            limit_s = 0
        deadline = time.monotonic() + limit_s
        self._waiting[place] += 1
        try:
            while not has_worker():
                status, listed = best_status(directory.devices, model), directory.models.get(model)
                if status is None or listed is None or listed.removed:
                    return False
                if status.state is LoadState.FAILED:
                    # The cause may name the server's files, so only an operator sees it.
                    message = f"{model} failed to load; `slackwater models list` shows an operator the cause."
                    raise NotLoaded(Kind.UNAVAILABLE, message, _seconds_until(status.retry_at or 0))
                await self._note_call(model, call.tier)
                if time.monotonic() >= deadline:
                    wait_s = _seconds_until(self._ready_at(model))
                    message = f"{model} is loaded on demand and is not ready; try again in {wait_s} s, {OR_QUEUE_IT}."
                    raise NotLoaded(Kind.NO_CAPACITY, message, wait_s)
                await asyncio.sleep(POLL_S)
                await directory.refresh(max_age_s=POLL_S)
            return True
        finally:
            self._waiting -= Counter([place])

    async def _note_call(self, model: str, tier: Tier) -> None:
        if (now := time.monotonic()) - self._noted_at.get((model, tier), -math.inf) >= _NOTE_EVERY_S:
            self._noted_at[model, tier] = now
            await asyncio.to_thread(self._store.on_demand.note_call, model, tier)

    def _ready_at(self, model: str) -> float:
        """When the device that can be first is expected to have loaded the model."""
        return min(
            (
                (status.since if device.holder == model else max(device.reserved_until, time.time()))
                + (status.load_s or _FIRST_LOAD_S)
                for device in self._directory.devices
                if (status := device.models.get(model))
            ),
            default=0.0,
        )


def _seconds_until(moment: float) -> int:
    return max(math.ceil(moment - time.time()), 1)

"""Reads from the store which on-demand models have work, and gives them turns on this command's devices."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from slackwater.cli.on_demand.device import Device
from slackwater.cli.on_demand.offers import Offers
from slackwater.cli.on_demand.turns import Need
from slackwater.core.on_demand import LoadState, OnDemandDevice
from slackwater.core.requests import Tier
from slackwater.core.settings import Settings
from slackwater.store import Store, StoreUnavailable
from slackwater.store.on_demand import Demand

log = logging.getLogger(__name__)

TICK_S = 0.2
EMPTY_TICK_S = 1.0
"""While there is no on-demand model."""
_RECENT_CALL_S = 5.0
_RENEW_AFTER = 0.2


class Loader:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        offers: Offers,
        devices: Sequence[Device],
        starting: Collection[str] = (),
    ) -> None:
        """`starting` names the always-on workers that have yet to load. They get their memory first."""
        self._settings, self._store, self._offers = settings, store, offers
        self._devices, self._starting = list(devices), set(starting)
        self._called_at: dict[tuple[str, Tier], float | None] = {}
        self._called: set[tuple[str, Tier]] = set()
        """A live request counts until the model has a worker, since its client may have been told to come back."""
        self._published: dict[str, tuple[OnDemandDevice, float]] = {}

    def run(self, stop: threading.Event, on_ready: Callable[[], None]) -> None:
        """Work until `stop` is set or every device has been drained. While the store is down, nothing is switched."""
        ready = False
        try:
            while self._devices and not stop.is_set():
                for device in self._devices:
                    device.follow_worker()
                with suppress(StoreUnavailable):
                    self._tick()
                    if not ready:
                        on_ready()
                    ready = True
                stop.wait(TICK_S if self._offers.by_model else EMPTY_TICK_S)
        finally:
            self._close()

    def _tick(self) -> None:
        demand, draining = self._offers.refresh(), self._store.on_demand.draining()
        served = self._served() if demand or self._starting else set()
        needs = self._needs(demand, served)
        for device in list(self._devices):
            if device.name not in self._published:
                self._store.on_demand.withdraw(device.name)
            elif device.name in draining:
                device.drain("the device was drained")
            if device.dead_worker:
                self._store.workers.forget_under(device.name)
                device.dead_worker = False
            if device.draining and not device.worker:
                self._store.on_demand.withdraw(device.name)
                self._devices.remove(device)
                log.info("%s has drained, and loads no model until this command is started again.", device.name)
                continue
            if not (device.draining or self._starting):
                self._schedule(device, demand, needs, served)
            self._publish(device.state(self._offers.by_model, needs))

    def _served(self) -> set[str]:
        """The models that have a worker, on demand or not."""
        workers = self._store.workers.live()
        self._starting -= {worker.name for worker in workers}
        return {worker.model for worker in workers if not worker.draining}

    def _needs(self, demand: Mapping[str, Demand], served: Collection[str]) -> dict[str, Need]:
        needs = {}
        for model, each in demand.items():
            offer = self._offers.by_model[model]
            for tier, at in ((Tier.SYNC, each.sync_called_at), (Tier.FLEX, each.flex_called_at)):
                if at and at != self._called_at.get((model, tier)) and each.read_at - at < _RECENT_CALL_S:
                    self._called.add((model, tier))
                self._called_at[model, tier] = at
                if model in served or offer.removed:
                    self._called.discard((model, tier))
            may_run = each.controls.allows_queued_work(each.read_at)
            need = Need(
                sync=(model, Tier.SYNC) in self._called,
                flex=may_run and (model, Tier.FLEX) in self._called,
                items=may_run and each.has_batches and self._store.queue.has_ready_items(model),
            )
            if offer.checkpoint and any(need):
                needs[model] = need
        return needs

    def _schedule(
        self, device: Device, demand: Mapping[str, Demand], needs: Mapping[str, Need], served: Collection[str]
    ) -> None:
        now, worker, turns = time.monotonic(), device.worker, device.turns
        others = [each for each in self._store.on_demand.devices() if each.name != device.name] if needs else []
        taken = {*served, device.holder, *(each.holder for each in others)}
        waiting = {model: need for model, need in needs.items() if model not in taken and device.may_load(model)}
        turns.set_waiting(now, waiting)
        if device.holder is None:
            if model := turns.next_model():
                self._take(device, model, needs, exclusive=True)
            elif model := _needs_another_replica(device, needs, others):
                self._take(device, model, needs, exclusive=False)
        elif worker and not device.next:
            if worker.model not in demand:
                device.unload("it was removed")
            elif turn := worker.turn:
                may_run = demand[worker.model].controls.allows_queued_work(demand[worker.model].read_at)
                turn.observe(now, worker.use, has_ready_items=worker.model in needs, may_run_queued=may_run)
                shared = any(waiting.keys() & each.models.keys() for each in others)
                if turns.must_give_way(now, turn, shared=shared) and (model := turns.next_model()):
                    self._take(device, model, needs, exclusive=True)
                elif turn.is_idle(now) and (model := _needs_another_replica(device, needs, others)):
                    self._take(device, model, needs, exclusive=False)
                elif turns.is_unused(now, turn):
                    device.unload(f"it has had nothing to run for {self._settings.on_demand_idle_s:g} s")
        device.load_next(self._offers.by_model)

    def _take(self, device: Device, model: str, needs: Mapping[str, Need], *, exclusive: bool) -> None:
        """The store learns of it first, so that two devices do not both unload their models for one that waits."""
        state = replace(device.state(self._offers.by_model, needs), holder=model)
        if self._publish(state, exclusive=exclusive):
            device.turns.take(model)
            device.next = model, needs[model]
            device.unload(f"it is the turn of {model}")

    def _publish(self, state: OnDemandDevice, *, exclusive: bool = False) -> bool:
        now, lease_s = time.monotonic(), self._settings.lease_s
        before, renew_at = self._published.get(state.name, (None, 0.0))
        if state != before or now >= renew_at:
            if not self._store.on_demand.publish(state, lease_s, exclusive=exclusive):
                return False
            self._published[state.name] = state, now + lease_s * _RENEW_AFTER
        return True

    def _close(self) -> None:
        self._offers.close()
        for device in self._devices:
            device.drain("Slackwater is stopping")
        with suppress(StoreUnavailable):
            for device in self._devices:
                self._store.on_demand.withdraw(device.name)
        while any(device.worker for device in self._devices):
            time.sleep(TICK_S / 4)
            for device in self._devices:
                device.follow_worker()


def _needs_another_replica(device: Device, needs: Mapping[str, Need], others: Sequence[OnDemandDevice]) -> str | None:
    """A model that still has unclaimed items after it has been loaded elsewhere for as long as its load took."""
    for model, need in needs.items():
        if need.items and model != device.holder and device.may_load(model):
            held = [each.models[model] for each in others if each.holder == model and model in each.models]
            if held and all(
                each.state is LoadState.LOADED and time.time() - each.since > (each.load_s or 0) for each in held
            ):
                return model
    return None

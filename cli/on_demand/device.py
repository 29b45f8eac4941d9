"""One device of a loader, and the worker process that has it now."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from slackwater.cli.child import Child
from slackwater.cli.on_demand.offers import Backoff, Offer
from slackwater.cli.on_demand.turns import Need, Turn, Turns
from slackwater.cli.roles import DRAINED, EXIT_GRACE_S, Replica
from slackwater.core.errors import SlackwaterError
from slackwater.core.on_demand import LoadState, LoadStatus, OnDemandDevice, WorkerUse
from slackwater.core.settings import Settings

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 1800.0

StartWorker = Callable[[Replica, bytes], Child]


@dataclass(slots=True)
class RunningWorker:
    model: str
    need: Need
    child: Child
    started_at: float
    turn: Turn | None = None
    """None while it loads."""
    use: WorkerUse = field(default_factory=WorkerUse)
    kill_at: float | None = None
    """Set once it has been asked to leave."""


class Device:
    """A worker starts only once the one before it has exited, so two models never hold the memory together."""

    def __init__(self, settings: Settings, replica: Replica, start_worker: StartWorker) -> None:
        """`replica` is the plan for each of its workers, but for the model."""
        self.name = replica.name
        self.turns = Turns(settings.on_demand_idle_s, settings.on_demand_turn_s)
        self.worker: RunningWorker | None = None
        self.next: tuple[str, Need] | None = None
        self.draining = False
        self.dead_worker = True
        """A worker of this device may have died, and left its row in the store."""
        self._settings, self._replica, self._start_worker = settings, replica, start_worker
        self._failures: dict[str, Backoff] = {}
        self._load_s: dict[str, float] = {}
        self._statuses: dict[str, LoadStatus] = {}

    @property
    def holder(self) -> str | None:
        if self.next:
            return self.next[0]
        return self.worker.model if self.worker and self.worker.kill_at is None else None

    def may_load(self, model: str) -> bool:
        return model not in self._failures or self._failures[model].is_over

    def load_next(self, offers: Mapping[str, Offer]) -> None:
        if self.worker or not self.next:
            return
        (model, need), self.next = self.next, None
        if model in offers and (checkpoint := offers[model].checkpoint):
            log.info("Loading %s on %s.", model, self.name)
            replica = replace(self._replica, name=OnDemandDevice(self.name).worker_name(model), model=model)
            self.worker = RunningWorker(model, need, self._start_worker(replica, checkpoint), time.monotonic())

    def unload(self, reason: str) -> None:
        """The worker gives back its items, and finishes its live requests."""
        if self.worker and self.worker.kill_at is None:
            log.info("Unloading %s from %s: %s.", self.worker.model, self.name, reason)
            self.worker.kill_at = time.monotonic() + self._settings.drain_s + EXIT_GRACE_S
            self.worker.child.terminate()

    def drain(self, reason: str) -> None:
        self.draining, self.next = True, None
        self.unload(reason)

    def follow_worker(self) -> None:
        """Read what the worker has reported, and clear up after it if it has ended."""
        if (worker := self.worker) is None:
            return
        now = time.monotonic()
        while worker.child.pipe.poll():
            message = worker.child.receive()
            if message is None or message == DRAINED or isinstance(message, SlackwaterError):
                return self._end(worker, message)
            if isinstance(message, WorkerUse):
                worker.use = message
            else:
                self._load_s[worker.model] = load_s = now - worker.started_at
                self._failures.pop(worker.model, None)
                worker.turn = self.turns.begin(now, load_s, worker.need)
        if worker.kill_at is not None and now > worker.kill_at:
            self._end(worker, None)
        elif worker.turn is None and now - worker.started_at > LOAD_TIMEOUT_S:
            self._end(worker, SlackwaterError(f"It had not loaded after {LOAD_TIMEOUT_S:g} s."))

    def _end(self, worker: RunningWorker, message: object) -> None:
        exit_text = worker.child.reap(wait_s=2)
        self.worker, self.dead_worker = None, message != DRAINED
        if worker.kill_at is not None:
            return
        cause = str(message) if isinstance(message, SlackwaterError) else f"Its worker {exit_text}."
        if message == DRAINED:
            self.drain("it was drained")
        elif worker.turn:
            log.warning("%s has stopped on %s, and loads again if it has work. %s", worker.model, self.name, cause)
        else:
            self._failures[worker.model] = failure = Backoff.after(cause, self._failures.get(worker.model))
            text = "%s could not load on %s, and is not tried again for %g s. %s"
            log.warning(text, worker.model, self.name, failure.delay_s, cause)

    def state(self, offers: Mapping[str, Offer], needs: Mapping[str, Need]) -> OnDemandDevice:
        before, self._statuses = self._statuses, {}
        for model, offer in offers.items():
            if model not in before or before[model].added_at != offer.added_at:
                self._failures.pop(model, None)  # Adding a model again is how an operator asks for a retry now.
            state, failure = self._state_of(model, offer, needs), offer.failure or self._failures.get(model)
            since = before[model].since if model in before and before[model].state is state else time.time()
            error, retry_at = (failure.error, failure.retry_at) if failure else (None, None)
            self._statuses[model] = LoadStatus(state, since, self._load_s.get(model), error, retry_at, offer.added_at)
        loaded = self._statuses.get(self.worker.model) if self.worker else None
        turn = self.worker.turn if self.worker and not self.next else None
        reserved_until = loaded.since + turn.shortest_s if loaded and turn else 0.0
        return OnDemandDevice(self.name, self.holder, self._statuses, reserved_until)

    def _state_of(self, model: str, offer: Offer, needs: Mapping[str, Need]) -> LoadState:
        if offer.checkpoint is None:
            return LoadState.FAILED if offer.failure else LoadState.DOWNLOADING
        if model == self.holder:
            return LoadState.LOADED if self.worker and self.worker.turn and not self.next else LoadState.LOADING
        if not self.may_load(model):
            return LoadState.FAILED
        return LoadState.WAITING if model in needs else LoadState.UNLOADED

"""Which on-demand model has a device, and for how long. Pure Python: the time is passed in."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from slackwater.core.on_demand import WorkerUse

RUN_PER_LOAD = 4
"""The shortest turn of a busy model, in times its load time. So loading takes at most a fifth of the device."""
QUIET_S = 0.5
"""A model is idle once it has had no work for this long, which is more than the gap between two claims."""
WINDOW_S = 600.0
"""Loads for live requests may follow each other at once until they have taken a fifth of this much time."""
_SHORTEST_TURN_S = 2.0
_STALLED_S = 10.0


class Need(NamedTuple):
    """Why a model should be loaded. Work that is paused or otherwise held is no reason."""

    sync: bool = False
    flex: bool = False
    items: bool = False


@dataclass(slots=True)
class Turn:
    """One stay of a model on a device."""

    ready_at: float
    load_s: float
    for_call: bool
    """It was loaded for a live request, whose client may have been told to come back."""
    use: WorkerUse = field(default_factory=WorkerUse)
    busy_at: float = field(init=False)
    called_at: float = float("-inf")
    progress_at: float = float("-inf")

    def __post_init__(self) -> None:
        self.busy_at = self.ready_at

    @property
    def shortest_s(self) -> float:
        return max(RUN_PER_LOAD * self.load_s, _SHORTEST_TURN_S)

    def is_idle(self, now: float) -> bool:
        """The pauses of a conversation do not count: a reload would take longer than they do."""
        return now - self.busy_at >= QUIET_S and now - self.called_at >= self.load_s and not self.awaits_call(now)

    def awaits_call(self, now: float) -> bool:
        return self.for_call and not self.use.accepted_calls and now - self.ready_at < self.shortest_s

    def observe(self, now: float, use: WorkerUse, *, has_ready_items: bool, may_run_queued: bool) -> None:
        if use.sync_requests or use.accepted_calls != self.use.accepted_calls:
            self.busy_at = self.called_at = now
        if may_run_queued and (has_ready_items or use.has_items or use.flex_requests):
            self.busy_at = now
        if use.queued_tokens != self.use.queued_tokens:
            self.progress_at = now
        self.use = use


class Turns:
    """The order of the models that wait for one device."""

    def __init__(self, idle_s: float, turn_s: float) -> None:
        self._idle_s, self._turn_s = idle_s, turn_s
        self._waiting: dict[str, tuple[float, Need]] = {}
        """Since when each has waited, the longest first."""
        self._last_was_called = False
        self._loads_for_calls: deque[tuple[float, float]] = deque()

    def set_waiting(self, now: float, needs: Mapping[str, Need]) -> None:
        since = {model: at for model, (at, _) in self._waiting.items() if model in needs}
        since |= {model: now for model in needs if model not in since}
        self._waiting = {model: (at, needs[model]) for model, at in since.items()}

    def next_model(self) -> str | None:
        """Models with a sync request and models with only queued work alternate, each kind in the order it came."""
        other_kind = (model for model, (_, need) in self._waiting.items() if need.sync != self._last_was_called)
        return next(other_kind, next(iter(self._waiting), None))

    def take(self, model: str) -> None:
        _, need = self._waiting.pop(model, (0, Need()))
        self._last_was_called = need.sync

    def begin(self, now: float, load_s: float, need: Need) -> Turn:
        if not need.items:
            self._loads_for_calls.append((now, load_s))
        return Turn(now, load_s, need.sync or need.flex)

    def is_unused(self, now: float, turn: Turn) -> bool:
        return now - turn.busy_at >= max(self._idle_s, QUIET_S) and not turn.awaits_call(now)

    def must_give_way(self, now: float, turn: Turn, *, shared: bool) -> bool:
        """With `shared`, other devices offer the waiting models too, and those with less to lose get to go first."""
        if not self._waiting:
            return False
        needs = [need for _, need in self._waiting.values()]
        waited_s, ran_s = now - next(iter(self._waiting.values()))[0], now - turn.ready_at
        called = any(need.sync for need in needs)
        idle = turn.is_idle(now) or (called and now - turn.busy_at >= QUIET_S and not turn.awaits_call(now))
        if shared and waited_s < (1 if idle else 3) * QUIET_S:
            return False
        if idle:
            return any(need.items for need in needs) or ran_s >= turn.shortest_s or self._may_load_for_call(now)
        # Items start again after an unload, so ones that take longer than a turn would otherwise never end.
        if turn.use.has_items and not turn.use.finished_items and now - turn.progress_at < _STALLED_S:
            return False
        return ran_s >= max(turn.shortest_s, 0 if called else self._turn_s)

    def _may_load_for_call(self, now: float) -> bool:
        loads = self._loads_for_calls
        while loads and now - loads[0][0] > WINDOW_S:
            loads.popleft()
        return sum(load_s for _, load_s in loads) < WINDOW_S / (RUN_PER_LOAD + 1)

"""How many queued requests a server may have whose steps we cannot shape. Pure: the clock is passed in."""

import math
from collections import deque
from collections.abc import Callable

from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Controls
from slackwater.engine.scheduling.policy import EXPECT_LIVE_S
from slackwater.workers.backends.attached.step_times import StepTimes
from slackwater.workers.backends.attached.tracking import TrackedRequest

_LIVE_PREFILL_S, _QUIET_PREFILL_S = 0.1, 3.0
"""How long queued prefills may take, with and without live traffic expected. A new live request waits for them."""
_MAX_CREDIT_S = 0.5
_MAX_TOKENS_AHEAD, _MAX_BEHIND_S = 8, 10.0
"""How far ahead of `token_target_ms` live tokens may count as being, in tokens, and how far behind it."""


class Throttle:
    def __init__(self, slots: int, max_queued: int, clock: Callable[[], float]) -> None:
        self.controls = Controls()
        self.step_times = StepTimes()
        self._slots, self._max_queued, self._clock = slots, max_queued, clock
        self._max_prefills = 1.0
        """How many queued requests may be in prefill at once. It grows by one and shrinks by half."""
        self._credit_s = 0.0
        """Time that queued prefills may take from live requests. It is earned at the rate of `slack`."""
        self._ahead_s = 0.0
        """How much sooner tokens have come than `token_target_ms` asks. Queued prefills may take that time too."""
        self._live_at = self._prefill_at = self._queued_prefill_at = -math.inf
        self._live = self._direct = self._queued = self._decoding = 0
        self._live_at_arrival = 0
        """How many live requests there were when the last one arrived."""
        self._prefilling = self._prefilling_queued = False
        self._arrivals_were_direct: deque[bool] = deque(maxlen=8)

    @property
    def expects_live(self) -> bool:
        """Live traffic has come lately, so more is expected."""
        return self._clock() - self._live_at <= EXPECT_LIVE_S

    @property
    def expects_direct(self) -> bool:
        """One of the latest live requests went straight to the server."""
        return self.expects_live and any(self._arrivals_were_direct)

    @property
    def _target_s(self) -> float:
        return (self.controls.token_target_ms or 0) / 1000

    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        live = self._live_at_arrival
        return self.step_times.target_estimates(live, self._room(live), self.controls.slack)

    def max_running(self, live: int) -> int:
        """While live traffic is expected, a slot stays free and steps stay short."""
        if not self.expects_live:
            return self._max_queued
        room, times = self._room(live), self.step_times
        # Between two live requests, those that the next one would leave running go on.
        by_target = times.max_within_target(max(live, 1), self._target_s) if self._target_s else 0
        if live:
            return min(room, max(times.max_piggybacked(live, self.controls.slack), by_target))
        # At least two, so that one request decodes during the steps of another's prefill.
        return min(room, max(times.max_with_short_steps(), by_target, 2))

    def max_prefills(self, live: int, running: list[TrackedRequest]) -> int:
        if not live:
            # A direct request is seen too late to abort the prefills that wait, so its first step has those too.
            return 1 if self.expects_direct else int(self._max_prefills)
        if self._target_s and self._ahead_s > 0:
            return int(self._max_prefills) * all(each.queued or each.token_at is not None for each in running)
        return int(self._credit_s > 0 and all(each.token_at is not None for each in running))

    def back_off(self) -> None:
        self._max_prefills = 1.0

    def on_time_passed(self, passed_s: float, live: int) -> None:
        """`live` is how many live requests there are from now on."""
        self._credit_s = min(self._credit_s + passed_s * self.controls.slack, _MAX_CREDIT_S)
        if self._target_s and not (self._live and (self._queued or self._decoding)):  # No live token is being timed.
            step_s = self.step_times.predict_s(self._live) if self._live else 0.0
            self._add_ahead(passed_s * max(1 - step_s / self._target_s, 0))
        if live:
            if not self.expects_live:
                self._max_prefills = 1.0
            self._live_at = self._clock()
        if live > self._live:
            self._live_at_arrival = live

    def on_scheduled(self, running: list[TrackedRequest], direct: int) -> None:
        self._queued = sum(each.queued for each in running)
        live = len(running) - self._queued + direct
        if live > self._live:
            self._arrivals_were_direct.append(direct > self._direct)
        self._live, self._direct = live, direct
        self._decoding = sum(each.token_at is not None for each in running)
        self._prefilling = self._decoding < len(running)
        if self._prefilling_queued:
            self._queued_prefill_at = self._clock()
        self._prefilling_queued = any(each.queued and each.token_at is None for each in running)

    def on_direct_finished(self) -> None:
        self._live_at = self._clock()
        self._arrivals_were_direct.append(True)

    def on_first_token(self) -> None:
        self._prefill_at = self._clock()

    def on_queued_prefill(self, took_s: float) -> None:
        allowed_s = _LIVE_PREFILL_S if self.expects_live else _QUIET_PREFILL_S
        self._max_prefills = (
            min(self._max_prefills + 1, self._max_queued) if took_s <= allowed_s else max(self._max_prefills / 2, 1)
        )
        # A prefill that only the target allowed is not charged: that debt would stop the queue once the target is gone.
        if self._live and (self._credit_s > 0 or not self._target_s):
            self._credit_s -= took_s

    def on_tokens(self, since: float, tokens: int) -> None:
        """All streams share the server's steps, so a queued one also times the tokens of direct traffic."""
        requests, seconds = max(self._decoding + self._direct, 1), self._clock() - since
        if not self._prefilling and since >= self._prefill_at:
            self.step_times.record(requests, seconds, tokens)
        if self._live:
            if not self._prefilling_queued and since >= self._queued_prefill_at:
                self.step_times.record_live(requests, seconds, tokens)
            if (ahead_s := self._target_s * tokens - seconds) > 0 or self._queued:
                self._add_ahead(ahead_s / max(self._decoding, 1))

    def _add_ahead(self, seconds: float) -> None:
        if target_s := self._target_s:
            self._ahead_s = min(max(self._ahead_s + seconds, -_MAX_BEHIND_S), _MAX_TOKENS_AHEAD * target_s)

    def _room(self, live: int) -> int:
        return max(self._slots - live - (self._slots > 2), 0)

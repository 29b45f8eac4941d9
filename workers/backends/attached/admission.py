"""Admission control: which queued requests may be running on an attached server now. Pure: the clock is passed in.

We cannot schedule that server's steps. We decide only when to send a queued request, and when to preempt it by closing
its connection. *Live* requests are our own sync requests and those that go straight to the server.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached.direct import DirectTraffic
from slackwater.workers.backends.attached.gauges import Load
from slackwater.workers.backends.attached.step_times import StepTimes
from slackwater.workers.backends.attached.tracking import Isolation, TrackedRequest

EXPECT_LIVE_S = 60.0
"""How long after a live request more of them are expected."""
_LIVE_PREFILL_S, _QUIET_PREFILL_S = 0.1, 3.0
"""How long queued prefills may take, with and without live traffic expected. A new live request waits for them."""
_KV_FULL = 0.9
_MAX_CREDIT_S = 0.5
_MAX_TOKENS_AHEAD, _MAX_BEHIND_S = 8, 10.0
"""How far ahead of `token_target_ms` live tokens may count as being, in tokens, and how far behind it."""
_BACK_OFF_S = 1.0


class AdmissionController:
    def __init__(self, slots: int, clock: Callable[[], float], gauge_lag_s: float = 1.0) -> None:
        self.controls = Controls()
        self.reachable = True
        self.outages = 0
        self.last_answered_sent_at = -math.inf
        """When the newest queued request or probe that the server has begun to answer was sent."""
        self.failing_sequences = 0
        self.refusing = False
        """The server refused a queued request, and has started to answer none since."""
        self.max_queued = slots + slots // 4
        """A few more than the slots: they wait in the server, so that a slot is refilled without missing a step."""
        self.busy_s = self.sync_s = self.queued_s = 0.0
        self._slots, self._clock = slots, clock
        self._requests: list[TrackedRequest] = []
        self._step_times, self._direct = StepTimes(), DirectTraffic(gauge_lag_s)
        self._kv_full = False
        self._kv_limit = float(self.max_queued)
        """How many queued requests fit in the KV cache. It halves when the cache overflows, and grows back slowly."""
        self._max_prefills = 1.0
        """How many queued requests may be in prefill at once. It grows by one and shrinks by half."""
        self._credit_s = 0.0
        """Time that queued prefills may take from live requests. It is earned at the rate of `slack`."""
        self._ahead_s = 0.0
        """How much sooner tokens have come than `token_target_ms` asks. Queued prefills may take that time too."""
        self._protected: TrackedRequest | None = None
        self._isolation = Isolation()
        self._failing_accounts: set[str] = set()
        """The last of their requests to end, or to be retried, failed while the server was up."""
        self._probes = 0
        self._scheduled_at = clock()
        self._live_at = self._prefill_at = self._back_off_until = self._protect_at = -math.inf
        self._live = self._queued = self._decoding = 0
        self._live_at_arrival = 0
        """How many live requests there were when the last one arrived."""
        self._prefilling = self._prefilling_queued = False
        self._queued_prefill_at = -math.inf

    @property
    def has_queued(self) -> bool:
        return any(request.tier is not Tier.SYNC for request in self._requests)

    @property
    def expects_live(self) -> bool:
        """Live traffic has come lately, so more is expected."""
        return self._clock() - self._live_at <= EXPECT_LIVE_S

    @property
    def running(self) -> list[TrackedRequest]:
        return [request for request in self._requests if request.running]

    @property
    def back_off_s(self) -> float:
        return max(self._back_off_until - self._clock(), 0)

    @property
    def _target_s(self) -> float:
        return (self.controls.token_target_ms or 0) / 1000

    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        live = self._live_at_arrival
        return self._step_times.target_estimates(live, self._room(live), self.controls.slack)

    def add(self, request: TrackedRequest) -> None:
        request.progress_at, request.running = self._clock(), request.tier is Tier.SYNC
        self._requests.append(request)
        self.schedule()

    def remove(self, request: TrackedRequest) -> None:
        self._requests.remove(request)
        self._end_protection(request)
        self._isolation.end(request, self._clock())
        request.running = False
        if self._failing_accounts:
            self._failing_accounts &= {each.account for each in self._requests}
        self._kv_limit = min(self._kv_limit + 0.25 / self._kv_limit, self.max_queued)
        self.schedule()

    def on_tokens(self, request: TrackedRequest, tokens: int) -> None:
        now, before = self._clock(), request.token_at
        request.token_at = now
        if request.resumable:
            request.progress_at = now
        if before is None:
            self._prefill_at = now
            if request.tier is not Tier.SYNC:
                self.refusing = False
                self.last_answered_sent_at = max(self.last_answered_sent_at, request.started_at)
                self._on_prefill_done(now - request.started_at)
            self.schedule()
        elif tokens > 0:
            self._record_tokens(before, now - before, tokens)

    def _record_tokens(self, since: float, seconds: float, tokens: int) -> None:
        """All streams share the server's steps, so a queued one also times the tokens of direct traffic."""
        requests = max(self._decoding + self._direct.requests, 1)
        if not self._prefilling and since >= self._prefill_at:
            self._step_times.record(requests, seconds, tokens)
        if self._live:
            if not self._prefilling_queued and since >= self._queued_prefill_at:
                self._step_times.record_live(requests, seconds, tokens)
            if (ahead_s := self._target_s * tokens - seconds) > 0 or self._queued:
                self._add_ahead(ahead_s / max(self._decoding, 1))

    def _add_ahead(self, seconds: float) -> None:
        if target_s := self._target_s:
            self._ahead_s = min(max(self._ahead_s + seconds, -_MAX_BEHIND_S), _MAX_TOKENS_AHEAD * target_s)

    def on_refused(self, request: TrackedRequest, *, kv_cache_full: bool = False) -> None:
        """The server takes no more for now, so back off for a moment."""
        if kv_cache_full and self._clock() >= self._back_off_until:
            self._kv_limit = max(self._queued / 2, 1)
        self._back_off()
        self._requeue(request)

    def on_failed(self, request: TrackedRequest) -> None:
        """The request waits for `retry`, and the others go on."""
        request.held_back = True
        self._requeue(request)

    def on_busy(self, request: TrackedRequest) -> None:
        """Like `on_failed`, for a refusal whose cause is still to be found. One that was expected stops no other."""
        if not self._is_failing(request):
            self._back_off()
        self.on_failed(request)

    def on_singled_out(self, request: TrackedRequest) -> None:
        """The server that refused the request has answered a probe. The request still waits for `retry`."""
        request.refusals += 1
        self.refusing = False
        self._isolation.end(request, self._clock())
        self.mark_failing(request.account)

    def retry(self, request: TrackedRequest) -> None:
        request.held_back = False
        self._isolation.end(request, self._clock())
        self.schedule()

    def mark_failing(self, account: str) -> None:
        """Until one of them succeeds, expect the account's requests to fail, and let them delay no other."""
        self._failing_accounts.add(account)
        self.schedule()

    def on_succeeded(self, request: TrackedRequest) -> None:
        self._failing_accounts.discard(request.account)

    def end_isolation(self) -> None:
        """A cause has been found, so the requests that failed beside it may run together again."""
        for request in self._requests:
            request.alone &= request is self._isolation.request

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Keeps a probe from being taken for direct traffic."""
        self._probes += 1
        self.schedule()
        try:
            yield
        finally:
            self._probes -= 1

    def on_probe(self, sent_at: float, *, passed: bool) -> None:
        if passed:
            self.last_answered_sent_at = max(self.last_answered_sent_at, sent_at)
            self._on_prefill_done(self._clock() - sent_at)
        else:
            self.outages += 1
            self._back_off()
        self.schedule()

    def on_unreachable(self) -> None:
        self.reachable = False
        self.outages += 1

    def _back_off(self) -> None:
        self.refusing = True
        self._max_prefills, self._back_off_until = 1.0, self._clock() + _BACK_OFF_S

    def _requeue(self, request: TrackedRequest) -> None:
        """The request goes to the back of the queue, in case the server will never take it."""
        self._requests.remove(request)
        self._requests.append(request)
        self._end_protection(request)
        self._stop(request)
        self.schedule()

    def observe(self, asked_at: float, load: Load | None) -> None:
        """Update the estimate of direct traffic. `load` is None for a server that has no metrics."""
        if load:
            self._direct.read_gauges(asked_at, load.requests)
            self._kv_full = (load.kv_share or 0) > _KV_FULL
        else:
            self._direct.read_slowdown(self._clock(), self._step_times.take_slowdown(self.controls.slack))
        self.schedule()

    def schedule(self) -> None:
        now = self._clock()
        self._record_time(now)
        queued = sorted(
            (each for each in self._requests if each.tier is not Tier.SYNC), key=lambda t: t.tier is Tier.BATCH
        )
        own_live = len(self._requests) - len(queued)
        if live := own_live + self._direct.requests:
            if not self.expects_live:
                self._max_prefills = 1.0
            self._live_at = now
        if live > self._live:
            self._live_at_arrival = live
        self.failing_sequences = sum(each.tier is Tier.BATCH and self._is_failing(each) for each in queued)
        if self.controls.paused or not self.reachable:
            for request in queued:
                self._stop(request)
        else:
            limit = min(self._queued_limit(live), int(self._kv_limit))
            admissible = self._admissible(queued, now)
            self._protect_starved(admissible, now)
            self._preempt(queued, limit, arrived=live > self._live)
            if now >= self._back_off_until:
                self._admit(admissible, limit, live, now)
        running = self.running
        self._live, self._queued = live, len(running) - own_live
        for request in running:
            request.beside_queued |= self._queued > 1
            request.beside_live |= live > 0
        self._decoding = sum(request.token_at is not None for request in running)
        self._prefilling = self._decoding < len(running)
        if self._prefilling_queued:
            self._queued_prefill_at = now
        self._prefilling_queued = any(request.queued and request.token_at is None for request in running)
        self._direct.note_ours(now, len(running) + self._probes, self._decoding)

    def _is_failing(self, request: TrackedRequest) -> bool:
        return request.alone or request.faults > 0 or request.refusals > 0 or request.account in self._failing_accounts

    def _admissible(self, queued: list[TrackedRequest], now: float) -> list[TrackedRequest]:
        """The requests that may run. To isolate one, others are preempted if they lose no tokens, and else finish."""
        ready = [each for each in queued if not each.held_back]
        if self._protected is None and (suspects := [each for each in ready if each.alone]):
            self._isolation.begin(suspects, now, others_wait=not all(map(self._is_failing, ready)))
        if (isolated := self._isolation.request) is None:
            return [each for each in ready if not each.alone]
        others = [each for each in ready if each.running and each is not isolated]
        for request in others:
            if request.preemptible and (request.resumable or request.token_at is None):
                self._stop(request)
        return [] if isolated.held_back or any(each.running for each in others) else [isolated]

    def _queued_limit(self, live: int) -> int:
        """How many queued requests may run. While live traffic is expected, a slot stays free and steps stay short."""
        if not self.expects_live:
            return self.max_queued
        room, times = self._room(live), self._step_times
        # Between two live requests, those that the next one would leave running go on.
        by_target = times.max_within_target(max(live, 1), self._target_s) if self._target_s else 0
        if live:
            return 0 if self._kv_full else min(room, max(times.max_piggybacked(live, self.controls.slack), by_target))
        # At least two, so that one request decodes during the steps of another's prefill.
        return min(room, max(times.max_with_short_steps(), by_target, 2))

    def _room(self, live: int) -> int:
        return max(self._slots - live - (self._slots > 2), 0)

    def _preempt(self, queued: list[TrackedRequest], limit: int, *, arrived: bool) -> None:
        """Stop the newest requests over `limit` and, if a live one has `arrived`, all that are still in prefill."""
        preemptible = [each for each in queued if each.running and each.preemptible and each is not self._protected]
        if arrived:
            for request in preemptible:
                if request.token_at is None:
                    self._stop(request)
        for request in [each for each in preemptible if each.running][limit:]:
            self._stop(request)

    def _admit(self, queued: list[TrackedRequest], limit: int, live: int, now: float) -> None:
        if self._protected and not self._protected.running:
            self._start(self._protected, now)
        running = [request for request in queued if request.running]
        waiting = [request for request in queued if not request.running]
        places = Counter(request.account for request in running)

        def order(request: TrackedRequest) -> tuple[bool, int]:
            return request.tier is Tier.BATCH, places[request.account]

        first = min(waiting, key=order) if waiting and len(running) >= limit > 0 else None
        if first and (displaced := self._displaced_by(first, running, places)):
            self._stop(displaced)
            running.remove(displaced)
            places[displaced.account] -= 1
        most = int(self._max_prefills)
        if live and self._target_s and self._ahead_s > 0:
            most *= all(request.queued or request.token_at is not None for request in self.running)
        elif live:
            most = int(self._credit_s > 0 and all(request.token_at is not None for request in self.running))
        elif self._kv_full and running:
            most = 0
        # Failing requests have a count of their own: one that hangs would look like a prefill, and keep others out.
        prefills = Counter(self._is_failing(request) for request in running if request.token_at is None)
        for _ in range(min(limit - len(running), most if live else 2 * most)):
            waiting = [each for each in waiting if not each.running and prefills[self._is_failing(each)] < most]
            if not waiting:
                break
            self._start(request := min(waiting, key=order), now)
            places[request.account] += 1
            prefills[self._is_failing(request)] += 1

    def _displaced_by(
        self, waiting: TrackedRequest, running: list[TrackedRequest], places: Counter[str]
    ) -> TrackedRequest | None:
        """A flex request takes any batch item's place, and a batch item a failing one's if that evens out accounts."""
        for each in reversed(running):
            if each.tier is Tier.BATCH and each.preemptible and each is not self._protected:
                has_more = places[each.account] > places[waiting.account] + 1
                if waiting.tier is Tier.FLEX or (has_more and self._is_failing(each) and not self._is_failing(waiting)):
                    return each
        return None

    def _protect_starved(self, queued: list[TrackedRequest], now: float) -> None:
        """Enforce `min_share`: a request that has made no progress for `max_wait_s` runs to its end unpreempted."""
        if not self.controls.min_share:
            self._protected = None
        elif self._protected is None and now >= self._protect_at:
            starved = (each for each in queued if now - each.progress_at >= self.controls.max_wait_s)
            self._protected = next(starved, None) if self._live else None

    def _end_protection(self, request: TrackedRequest) -> None:
        """Delay the next protected request until this one's running time is only `min_share` of the time passed."""
        if request is self._protected:
            now, self._protected = self._clock(), None
            if request.running and self.controls.min_share:
                self._protect_at = now + (now - request.started_at) * (1 / self.controls.min_share - 1)

    def _on_prefill_done(self, took_s: float) -> None:
        allowed_s = _LIVE_PREFILL_S if self.expects_live else _QUIET_PREFILL_S
        self._max_prefills = (
            min(self._max_prefills + 1, self.max_queued) if took_s <= allowed_s else max(self._max_prefills / 2, 1)
        )
        # A prefill that only the target allowed is not charged: that debt would stop the queue once the target is gone.
        if self._live and (self._credit_s > 0 or not self._target_s):
            self._credit_s -= took_s

    def _start(self, request: TrackedRequest, now: float) -> None:
        request.running, request.started_at, request.token_at = True, now, None
        request.beside_queued = request.beside_live = False
        request.notify()

    def _stop(self, request: TrackedRequest) -> None:
        if request.running:
            request.running = False
            request.notify()

    def _record_time(self, now: float) -> None:
        """Split the time since the last `schedule` between live and queued work, by their numbers of requests."""
        passed_s, self._scheduled_at = now - self._scheduled_at, now
        if requests := self._live + self._queued:
            self.busy_s += passed_s
            self.sync_s += passed_s * self._live / requests
            self.queued_s += passed_s * self._queued / requests
        self._credit_s = min(self._credit_s + passed_s * self.controls.slack, _MAX_CREDIT_S)
        if self._target_s and not (self._live and (self._queued or self._decoding)):  # No live token is being timed.
            step_s = self._step_times.predict_s(self._live) if self._live else 0.0
            self._add_ahead(passed_s * max(1 - step_s / self._target_s, 0))

"""Admission control: which queued requests may be running on an attached server now. Pure: the clock is passed in.

We decide only when to send a queued request, and when to preempt it by closing its connection. A server that has our
scheduler plug-in gets every queued request at once, and preempts them itself. *Live* requests are our own sync requests
and those that go straight to the server.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached.direct import DirectFinishes, DirectTraffic
from slackwater.workers.backends.attached.gauges import Load
from slackwater.workers.backends.attached.plugin import Plugin
from slackwater.workers.backends.attached.throttle import Throttle
from slackwater.workers.backends.attached.tracking import Isolation, TrackedRequest

_KV_FULL = 0.9
_BACK_OFF_S = 1.0


class AdmissionController:
    def __init__(
        self, slots: int, clock: Callable[[], float], gauge_lag_s: float = 1.0, *, gauges_follow_steps: bool = False
    ) -> None:
        self.plugin: Plugin | None = None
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
        self.held_at = -math.inf
        """When the plug-in was last known to be holding queued requests back, for other work or a pause."""
        self._clock = clock
        self._requests: list[TrackedRequest] = []
        self._throttle = Throttle(slots, self.max_queued, clock)
        self._direct = DirectTraffic(gauge_lag_s, follows_steps=gauges_follow_steps)
        self._finishes = DirectFinishes()
        self._kv_full = False
        self._kv_limit = float(self.max_queued)
        """How many queued requests fit in the KV cache. It halves when the cache overflows, and grows back slowly."""
        self._protected: TrackedRequest | None = None
        self._isolation = Isolation()
        self._failing_accounts: set[str] = set()
        """The last of their requests to end, or to be retried, failed while the server was up."""
        self._probes = 0
        self._scheduled_at = clock()
        self._back_off_until = self._protect_at = -math.inf
        self._live = self._queued = 0

    @property
    def controls(self) -> Controls:
        return self._throttle.controls

    @controls.setter
    def controls(self, controls: Controls) -> None:
        self._throttle.controls = controls

    @property
    def has_queued(self) -> bool:
        return any(request.tier is not Tier.SYNC for request in self._requests)

    @property
    def expects_live(self) -> bool:
        return self._throttle.expects_live

    @property
    def expects_direct(self) -> bool:
        return self._throttle.expects_direct

    @property
    def running(self) -> list[TrackedRequest]:
        return [request for request in self._requests if request.running]

    @property
    def back_off_s(self) -> float:
        return max(self._back_off_until - self._clock(), 0)

    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        return self.plugin.target_estimates if self.plugin else self._throttle.target_estimates()

    def add(self, request: TrackedRequest) -> None:
        request.progress_at, request.running = self._clock(), request.tier is Tier.SYNC
        self._requests.append(request)
        self.schedule()

    def remove(self, request: TrackedRequest) -> None:
        self._requests.remove(request)
        self._end_protection(request)
        self._isolation.end(request, self._clock())
        if request.running:
            self._finishes.note_end(self._clock())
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
            self._throttle.on_first_token()
            if request.tier is not Tier.SYNC:
                self.refusing = False
                self.last_answered_sent_at = max(self.last_answered_sent_at, request.started_at)
                self._throttle.on_queued_prefill(now - request.started_at)
            self.schedule()
        elif tokens > 0:
            self._direct.step_began_at = before
            if not self.plugin:
                self._throttle.on_tokens(before, tokens)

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
            self._finishes.note_end(self._clock())

    def on_probe(self, sent_at: float, *, passed: bool) -> None:
        if passed:
            self.last_answered_sent_at = max(self.last_answered_sent_at, sent_at)
            self._throttle.on_queued_prefill(self._clock() - sent_at)
        else:
            self.outages += 1
            self._back_off()
        self.schedule()

    def on_unreachable(self) -> None:
        self.reachable = False
        self.outages += 1

    def _back_off(self) -> None:
        self.refusing = True
        self._throttle.back_off()
        self._back_off_until = self._clock() + _BACK_OFF_S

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
            if load.finished is not None and self._finishes.read(asked_at, self._clock(), load.finished):
                self._throttle.on_direct_finished()
            self._kv_full = (load.kv_share or 0) > _KV_FULL
        else:
            self._direct.read_slowdown(self._clock(), self._throttle.step_times.take_slowdown(self.controls.slack))
        self.schedule()

    def schedule(self) -> None:
        now = self._clock()
        queued = sorted(
            (each for each in self._requests if each.tier is not Tier.SYNC), key=lambda t: t.tier is Tier.BATCH
        )
        own_live = len(self._requests) - len(queued)
        live = own_live + self._direct.requests
        self._throttle.on_time_passed(now - self._scheduled_at, live)
        self._record_time(now)
        self.failing_sequences = sum(each.tier is Tier.BATCH and self._is_failing(each) for each in queued)
        if self.plugin and self.reachable:
            self._send_to_plugin(queued, now)
        elif self.controls.paused or not self.reachable:
            for request in queued:
                self._stop(request)
        else:
            limit = 0 if live and self._kv_full else min(self._throttle.max_running(live), int(self._kv_limit))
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
        self._throttle.on_scheduled(running, self._direct.requests)
        self._direct.note_ours(now, len(running) + self._probes, sum(each.token_at is not None for each in running))

    def _send_to_plugin(self, queued: list[TrackedRequest], now: float) -> None:
        if self.controls.paused or self._live or (self.plugin and self.plugin.was_busy):
            self.held_at = now
        admissible = self._admissible(queued, now)
        if not self.controls.paused and now >= self._back_off_until:
            for request in admissible:
                if not request.running:
                    self._start(request, now)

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
        most = 0 if self._kv_full and running and not live else self._throttle.max_prefills(live, self.running)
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

    def _start(self, request: TrackedRequest, now: float) -> None:
        request.running, request.started_at, request.token_at = True, now, None
        request.beside_queued = request.beside_live = False
        request.notify()

    def _stop(self, request: TrackedRequest) -> None:
        if request.running:
            self._finishes.note_end(self._clock())
            request.running = False
            request.notify()

    def _record_time(self, now: float) -> None:
        """Split the time since the last `schedule` between live and queued work: as the plug-in has, or by requests."""
        passed_s, self._scheduled_at = now - self._scheduled_at, now
        queued = 0 if self.controls.paused else self._queued
        if requests := self._live + queued:
            queued_share = self.plugin.queued_share if self.plugin and queued else queued / requests
            self.busy_s += passed_s
            self.sync_s += passed_s * (1 - queued_share)
            self.queued_s += passed_s * queued_share

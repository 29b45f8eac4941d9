"""Which queued requests may be in an attached server now. Pure: the clock is passed in.

We cannot reach into that server's steps. All that we decide is when a request is sent, and when it is taken back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.attached.direct import DirectTraffic
from slackwater.workers.attached.discovery import Load
from slackwater.workers.attached.pace import Pace

WARY_S = 60.0
_WARY_PREFILL_S, _QUIET_PREFILL_S = 0.1, 3.0
"""How long our prompts may take together. A live request that arrives waits for the step that is reading them."""
_KV_FULL = 0.9
_MOST_CREDIT_S = 0.5
_BACK_OFF_S = 1.0


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place. `notify` is called when `running` changes."""

    tier: Tier
    notify: Callable[[], None] = lambda: None
    stoppable: bool = True
    resumable: bool = True
    """Whether it keeps its tokens when it is stopped."""
    running: bool = False
    started_at: float = 0.0
    token_at: float | None = None
    """None until the first token of this run."""
    progress_at: float = 0.0


class Governor:
    def __init__(self, slots: int, clock: Callable[[], float], gauge_lag_s: float = 1.0) -> None:
        self.controls = Controls()
        self.reachable = True
        self.refusing = False
        """The last that was heard of queued work is that the server turned it away."""
        self.most_queued = slots + slots // 4
        """A few wait in the server, so that a slot is refilled without missing a step."""
        self.busy_s = self.sync_s = self.queued_s = 0.0
        self._slots, self._clock = slots, clock
        self._tickets: list[Ticket] = []
        self._pace, self._direct = Pace(), DirectTraffic(gauge_lag_s)
        self._kv_full = False
        self._room = float(self.most_queued)
        """How many fit in a KV cache that has no gauge. It halves when that overflows, and grows back slowly."""
        self._prefills = 1.0
        """How many of ours may be without a first token. It grows by one and shrinks by half."""
        self._credit_s = 0.0
        """Time that our prompts may take from live requests. It is earned at the rate of `slack`."""
        self._guarded: Ticket | None = None
        self._decided_at = clock()
        self._live_at = self._prefill_at = self._held_until = self._guard_at = -math.inf
        self._live = self._queued = self._answered = 0
        self._prefilling = False

    @property
    def has_queued(self) -> bool:
        return any(ticket.tier is not Tier.SYNC for ticket in self._tickets)

    @property
    def wary(self) -> bool:
        """Live traffic has come lately, so more is expected."""
        return self._clock() - self._live_at <= WARY_S

    def enter(self, ticket: Ticket) -> None:
        ticket.progress_at, ticket.running = self._clock(), ticket.tier is Tier.SYNC
        self._tickets.append(ticket)
        self.decide()

    def leave(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        self._end_guard(ticket)
        self._room = min(self._room + 0.25 / self._room, self.most_queued)
        self.decide()

    def heard(self, ticket: Ticket, tokens: int) -> None:
        now, before = self._clock(), ticket.token_at
        ticket.token_at = now
        if ticket.resumable:
            ticket.progress_at = now
        if before is None:
            self._prefill_at = now
            if ticket.tier is not Tier.SYNC:
                self.refusing = False
                self._prefilled(now - ticket.started_at)
            self.decide()
        elif tokens > 0 and not self._prefilling and before >= self._prefill_at:
            self._pace.record(max(self._answered + self._direct.requests, 1), now - before, tokens)

    def turned_away(self, ticket: Ticket, *, crowded: bool = False) -> None:
        """Nothing more is sent for a moment. It goes to the back, in case the server will never take it."""
        if crowded and self._clock() >= self._held_until:
            self._room = max(self._queued / 2, 1)
        self._tickets.remove(ticket)
        self._tickets.append(ticket)
        self._end_guard(ticket)
        self.refusing = True
        self._prefills, self._held_until = 1.0, self._clock() + _BACK_OFF_S
        self._stop(ticket)
        self.decide()

    def observe(self, asked_at: float, load: Load | None) -> None:
        """None is for a server with no gauges."""
        if load:
            self._direct.read_gauges(asked_at, load.requests)
            self._kv_full = (load.kv_share or 0) > _KV_FULL
        else:
            self._direct.read_pace(self._clock(), self._pace.take_slowdown(self.controls.slack))
        self.decide()

    def decide(self) -> None:
        now = self._clock()
        self._account(now)
        queued = sorted(
            (each for each in self._tickets if each.tier is not Tier.SYNC), key=lambda t: t.tier is Tier.BATCH
        )
        own_live = len(self._tickets) - len(queued)
        if live := own_live + self._direct.requests:
            if not self.wary:
                self._prefills = 1.0
            self._live_at = now
        if self.controls.paused or not self.reachable:
            for ticket in queued:
                self._stop(ticket)
        else:
            most = min(self._most(live), int(self._room))
            self._guard(queued, now)
            self._make_way(queued, most, arrived=live > self._live)
            if now >= self._held_until:
                self._fill(queued, most, live, now)
        running = [ticket for ticket in self._tickets if ticket.running]
        self._live, self._queued = live, len(running) - own_live
        self._answered = sum(ticket.token_at is not None for ticket in running)
        self._prefilling = self._answered < len(running)
        self._direct.note_ours(now, len(running), self._answered)

    def _most(self, live: int) -> int:
        """With live traffic about, a slot stays free and steps stay short, for the next request that comes."""
        if not self.wary:
            return self.most_queued
        room = max(self._slots - live - (self._slots > 2), 0)
        if live:
            return 0 if self._kv_full else min(room, self._pace.riders(live, self.controls.slack))
        return min(room, max(self._pace.most_with_short_steps(), 2))  # One decodes in the steps of another's prompt.

    def _make_way(self, queued: list[Ticket], most: int, *, arrived: bool) -> None:
        """The youngest go first. A prompt that is being read would slow a new live request most, so it always goes."""
        stoppable = [each for each in queued if each.running and each.stoppable and each is not self._guarded]
        if arrived:
            for ticket in stoppable:
                if ticket.token_at is None:
                    self._stop(ticket)
        for ticket in [each for each in stoppable if each.running][most:]:
            self._stop(ticket)

    def _fill(self, queued: list[Ticket], most: int, live: int, now: float) -> None:
        if self._guarded and not self._guarded.running:
            self._start(self._guarded, now)
        running = [ticket for ticket in queued if ticket.running]
        waiting = [ticket for ticket in queued if not ticket.running]
        if waiting and waiting[0].tier is Tier.FLEX and len(running) >= most > 0:
            for ticket in [t for t in running if t.tier is Tier.BATCH and t.stoppable and t is not self._guarded][-1:]:
                self._stop(ticket)
                running.remove(ticket)
        prefills = int(self._prefills)
        if live:
            unanswered = any(ticket.token_at is None for ticket in self._tickets if ticket.running)
            prefills = int(self._credit_s > 0 and not unanswered)
        elif self._kv_full and running:
            prefills = 0
        starts = min(most - len(running), prefills - sum(ticket.token_at is None for ticket in running))
        for ticket in waiting[: max(starts, 0)]:
            self._start(ticket, now)

    def _guard(self, queued: list[Ticket], now: float) -> None:
        """A request that has gained nothing for `max_wait_s` runs to its end, whatever arrives."""
        if not self.controls.min_share:
            self._guarded = None
        elif self._guarded is None and now >= self._guard_at:
            starved = (each for each in queued if now - each.progress_at >= self.controls.max_wait_s)
            self._guarded = next(starved, None) if self._live else None

    def _end_guard(self, ticket: Ticket) -> None:
        """The next one waits until this one's time is `min_share` of the whole."""
        if ticket is self._guarded:
            now, self._guarded = self._clock(), None
            if ticket.running and self.controls.min_share:
                self._guard_at = now + (now - ticket.started_at) * (1 / self.controls.min_share - 1)

    def _prefilled(self, took_s: float) -> None:
        allowed_s = _WARY_PREFILL_S if self.wary else _QUIET_PREFILL_S
        self._prefills = (
            min(self._prefills + 1, self.most_queued) if took_s <= allowed_s else max(self._prefills / 2, 1)
        )
        if self._live:
            self._credit_s -= took_s

    def _start(self, ticket: Ticket, now: float) -> None:
        ticket.running, ticket.started_at, ticket.token_at = True, now, None
        ticket.notify()

    def _stop(self, ticket: Ticket) -> None:
        if ticket.running:
            ticket.running = False
            ticket.notify()

    def _account(self, now: float) -> None:
        """The time since the last decision is shared out by the number of requests."""
        passed_s, self._decided_at = now - self._decided_at, now
        if requests := self._live + self._queued:
            self.busy_s += passed_s
            self.sync_s += passed_s * self._live / requests
            self.queued_s += passed_s * self._queued / requests
        self._credit_s = min(self._credit_s + passed_s * self.controls.slack, _MOST_CREDIT_S)

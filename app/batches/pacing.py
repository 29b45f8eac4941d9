"""Keeps the gateway's heavy work (parsing, storing and writing out) from slowing live requests.

Threads share the GIL with the event loop, so more threads isolate nothing: the work itself has to rest.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Pause = Callable[[], None]

_BULK_DUTY = 0.1
"""Of one core, for the bulk work of all accounts together."""
_URGENT_DUTY = 0.2
"""Of one core, for each account's live requests, and its submits that are close to timing out."""
_BURST_S = 0.05
"""The CPU time that an account may use at full speed after a rest. Ordinary requests take less."""
_SLICE_S = 0.0015
_POLL_S = 0.02
_RECENT_S = 2.0
# The SDKs give up after 60 s and submit again, which would queue the batch twice.
_URGENT_AFTER_S = 40.0

LIVE = -math.inf
"""The `waiting_since` of work for a live request, which is urgent from the start."""
UNHURRIED = math.inf
"""The `waiting_since` of work that no client times out on."""


class Pacer:
    """Any work yields to other accounts' live requests. Bulk work also yields while `sync_running()`."""

    def __init__(self, sync_running: Callable[[], bool]) -> None:
        self._sync_running = sync_running
        self._lock = threading.Lock()
        self._resume_at: dict[bool, dict[str, float]] = {False: {}, True: {}}
        """By urgency and account."""
        self._last_live = ("", -math.inf)
        self._other_live_at = -math.inf
        """When an account other than that of `_last_live` was last live."""

    def note_live(self, account: str) -> None:
        """Call it when a live request starts or streams. Its account's next request is likely to follow soon."""
        if account != self._last_live[0]:
            self._other_live_at = self._last_live[1]
        self._last_live = account, time.monotonic()

    @contextmanager
    def pacing(self, account: str, waiting_since: float, free_s: float = 0.0) -> Iterator[Pause]:
        """Give this thread a `pause` to call often. It costs one clock read until a time slice is used up.

        `waiting_since` is when the client's request arrived, on the monotonic clock. Work after the last `pause` is
        paid for before the account's next work starts, except for `free_s` of it.
        """
        self._rest(account, waiting_since, 0.0)
        # Only CPU time is charged: waiting for a lock, a disk or a core slows nobody.
        began, charged_s = time.monotonic(), time.thread_time()

        def pause() -> None:
            nonlocal began, charged_s
            if time.monotonic() - began >= _SLICE_S:
                # Even when not throttling, this releases the GIL for the event loop.
                time.sleep(0)
                used_s = time.thread_time()
                self._rest(account, waiting_since, used_s - charged_s)
                began, charged_s = time.monotonic(), used_s

        try:
            yield pause
        finally:
            self.charge(account, waiting_since, max(time.thread_time() - charged_s - free_s, 0.0))

    def charge(self, account: str, waiting_since: float, worked_s: float) -> float:
        """Record CPU time, and return the seconds for which the account must now rest."""
        now = time.monotonic()
        urgent = now - waiting_since >= _URGENT_AFTER_S
        if not self._must_yield(account, urgent):
            return 0.0
        duty, resume_at = _URGENT_DUTY if urgent else _BULK_DUTY, self._resume_at[urgent]
        with self._lock:
            start = max(resume_at.get(account, -math.inf), now - worked_s - _BURST_S / duty)
            if not urgent and start > now - _BURST_S:
                duty /= 1 + sum(at > now - _BURST_S for other, at in resume_at.items() if other != account)
            resume_at[account] = until = start + worked_s / duty
        return max(until - now, 0.0)

    def _must_yield(self, account: str, urgent: bool) -> bool:
        last, live_at = self._last_live
        others_live = time.monotonic() - (self._other_live_at if last == account else live_at) < _RECENT_S
        return others_live or (not urgent and self._sync_running())

    def _rest(self, account: str, waiting_since: float, worked_s: float) -> None:
        until = self.charge(account, waiting_since, worked_s) + time.monotonic()
        while (left_s := until - (now := time.monotonic())) > 0:
            if not self._must_yield(account, now - waiting_since >= _URGENT_AFTER_S):
                return
            time.sleep(min(left_s, _POLL_S))

"""Keeps the gateway's bulk work (reading, storing and writing out batches) from slowing sync requests."""

import threading
import time
from collections.abc import Callable

_DUTY_CYCLE = 0.1
_SLICE_S = 0.0015
_POLL_S = 0.02
# The SDKs give up after 60 s and submit again, which would queue the batch twice.
_MAX_THROTTLED_S = 40.0


class Pacer:
    """Throttles all bulk threads together to a tenth of one core while `sync_running()`, and otherwise not at all."""

    def __init__(self, sync_running: Callable[[], bool]) -> None:
        self._sync_running = sync_running
        self._lock = threading.Lock()
        self._resume_at = 0.0

    def start(self, waiting_since: float) -> Callable[[], None]:
        """Return a `pause` for this thread to call often. It costs one clock read until a time slice is used up.

        Throttling stops once the client is close to timing out. `waiting_since` is when the client's request arrived,
        on the monotonic clock.
        """
        # Only CPU time is charged: waiting for a lock, a disk or a core slows nobody.
        began, charged_s = time.monotonic(), time.thread_time()

        def pause() -> None:
            nonlocal began, charged_s
            if time.monotonic() - began >= _SLICE_S:
                # Even when not throttling, this releases the GIL for the event loop.
                time.sleep(0)
                used_s = time.thread_time()
                if self._sync_running() and began - waiting_since < _MAX_THROTTLED_S:
                    self._throttle(used_s - charged_s)
                began, charged_s = time.monotonic(), used_s

        return pause

    def _throttle(self, worked_s: float) -> None:
        with self._lock:
            self._resume_at = until = max(self._resume_at, time.monotonic() - worked_s) + worked_s / _DUTY_CYCLE
        while self._sync_running() and (left_s := until - time.monotonic()) > 0:
            time.sleep(min(left_s, _POLL_S))

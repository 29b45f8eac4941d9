"""Keeps the gateway's bulk work (reading, storing and writing out batches) from slowing sync requests."""

import threading
import time
from collections.abc import Callable

_DUTY = 0.1
_SLICE_S = 0.0015
_LOOK_EVERY_S = 0.02
# The SDKs give up after 60 s and submit again, which would queue the batch twice.
_PATIENCE_S = 40.0


class Pacer:
    """While `is_live()`, all bulk threads together use a tenth of one core. Otherwise they run flat out."""

    def __init__(self, is_live: Callable[[], bool]) -> None:
        self._is_live = is_live
        self._lock = threading.Lock()
        self._rested_at = 0.0

    def start(self, waiting_since: float) -> Callable[[], None]:
        """A `pause` for this thread to call as often as it can. It costs one clock read until a slice is used up.

        The work stops resting once its client is close to timing out. `waiting_since` is on the monotonic clock.
        """
        # Rest is owed for CPU time only: waiting for a lock, a disk or a core slows nobody.
        began, charged_s = time.monotonic(), time.thread_time()

        def pause() -> None:
            nonlocal began, charged_s
            if time.monotonic() - began >= _SLICE_S:
                # Even with no rest owed, this hands the interpreter lock to the event loop.
                time.sleep(0)
                used_s = time.thread_time()
                if self._is_live() and began - waiting_since < _PATIENCE_S:
                    self._rest(used_s - charged_s)
                began, charged_s = time.monotonic(), used_s

        return pause

    def _rest(self, worked_s: float) -> None:
        with self._lock:
            self._rested_at = until = max(self._rested_at, time.monotonic() - worked_s) + worked_s / _DUTY
        while self._is_live() and (left_s := until - time.monotonic()) > 0:
            time.sleep(min(left_s, _LOOK_EVERY_S))

"""Keeps the gateway's bulk work (reading, storing and writing out batches) from slowing sync requests."""

import threading
import time
from collections.abc import Callable

_DUTY = 0.1
_SLICE_S = 0.001
# A slice that took longer than this was mostly waiting, for a lock or a disk.
_LONGEST_SLICE_S = 0.05
_LOOK_EVERY_S = 0.02


class Pacer:
    """While `is_live()`, all bulk threads together run for a tenth of the time. Otherwise they run flat out."""

    def __init__(self, is_live: Callable[[], bool]) -> None:
        self._is_live = is_live
        self._lock = threading.Lock()
        self._rested_at = 0.0

    def start(self) -> Callable[[], None]:
        """A `pause` for this thread to call as often as it can. It costs one clock read until a slice is used up."""
        began = time.monotonic()

        def pause() -> None:
            nonlocal began
            if (worked_s := time.monotonic() - began) >= _SLICE_S:
                self._rest(min(worked_s, _LONGEST_SLICE_S))
                began = time.monotonic()

        return pause

    def _rest(self, worked_s: float) -> None:
        # Even with no rest owed, this hands the interpreter lock to the event loop.
        time.sleep(0)
        if not self._is_live():
            return
        with self._lock:
            self._rested_at = until = max(self._rested_at, time.monotonic() - worked_s) + worked_s / _DUTY
        while self._is_live() and (left_s := until - time.monotonic()) > 0:
            time.sleep(min(left_s, _LOOK_EVERY_S))

"""A small shared file on which the engines of one device post their busy time and their sync work."""

import fcntl
import mmap
import os
import time
from pathlib import Path

from slackwater.core.errors import StartupError
from slackwater.core.models import Device

_SEATS = 16
_BUSY_S, _SYNC_AT = 0, _SEATS  # two rows of doubles, one column a seat
_SYNC_FRESH_S = 2.0  # a running engine posts many times a step, so one that died holds the others no longer than this


class SharedDeviceState:
    def __init__(self, folder: Path, device: Device, seat: int = 0) -> None:
        """A worker, which only reads, passes its engine's `seat`."""
        folder.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(folder / (device.uuid or device.kind), os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._fd, 2 * _SEATS * 8)
        self._cells = memoryview(mmap.mmap(self._fd, 0)).cast("d")
        self.seat = seat

    def take_seat(self) -> None:
        """Claim a column to write in. The lock, and so the seat, ends with the process."""
        for seat in range(_SEATS):
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, seat)
            except OSError:
                continue
            self.seat = seat
            self.post_sync(False)
            return
        raise StartupError(f"More than {_SEATS} models share one device: serve fewer.")

    def add_busy(self, seconds: float) -> None:
        self._cells[_BUSY_S + self.seat] += seconds

    def post_sync(self, running: bool) -> None:
        self._cells[_SYNC_AT + self.seat] = time.monotonic() if running else 0.0

    @property
    def busy_s(self) -> float:
        return sum(self._cells[_BUSY_S : _BUSY_S + _SEATS])

    @property
    def own_busy_s(self) -> float:
        return self._cells[_BUSY_S + self.seat]

    @property
    def others_have_sync(self) -> bool:
        posts = self._cells[_SYNC_AT : _SYNC_AT + _SEATS].tolist()
        del posts[self.seat]
        now = time.monotonic()  # a post from before a reboot may lie in the future
        return any(posts) and any(post and 0 <= now - post < _SYNC_FRESH_S for post in posts)

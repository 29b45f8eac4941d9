"""A small memory-mapped file in which the engines of one device publish their busy time and their sync work."""

import fcntl
import mmap
import os
import time
from pathlib import Path

from slackwater.core.errors import StartupError
from slackwater.core.models import Device

_MAX_ENGINES = 16
_BUSY_S, _SYNC_AT = 0, _MAX_ENGINES  # where two arrays of doubles start, each with one entry for each engine
_SYNC_FRESH_S = 2.0  # A running engine publishes many times a step, so a dead one holds up the others only this long.


class SharedDeviceState:
    def __init__(self, folder: Path, device: Device, engine_index: int = 0) -> None:
        """An engine goes on to call `register`. A worker, which only reads, passes its engine's index."""
        folder.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(folder / (device.uuid or device.kind), os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._fd, 2 * _MAX_ENGINES * 8)
        self._cells = memoryview(mmap.mmap(self._fd, 0)).cast("d")
        self.engine_index = engine_index

    def register(self) -> None:
        """Claim a free index to write at. It is held by a file lock, which ends with the process."""
        for index in range(_MAX_ENGINES):
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
            except OSError:
                continue
            self.engine_index = index
            self.publish_sync(False)
            return
        raise StartupError(f"More than {_MAX_ENGINES} models share one device: serve fewer.")

    def add_busy(self, seconds: float) -> None:
        self._cells[_BUSY_S + self.engine_index] += seconds

    def mark_alive(self) -> None:
        """Show the worker's watchdog, which follows the busy time, that the engine is waiting and has not hung."""
        self.add_busy(1e-7)

    def publish_sync(self, running: bool) -> None:
        self._cells[_SYNC_AT + self.engine_index] = time.monotonic() if running else 0.0

    @property
    def busy_s(self) -> float:
        """Summed over all the engines of the device."""
        return sum(self._cells[_BUSY_S : _BUSY_S + _MAX_ENGINES])

    @property
    def own_busy_s(self) -> float:
        return self._cells[_BUSY_S + self.engine_index]

    @property
    def others_have_sync(self) -> bool:
        times = self._cells[_SYNC_AT : _SYNC_AT + _MAX_ENGINES].tolist()
        del times[self.engine_index]
        now = time.monotonic()  # A time that was published before a reboot may lie in the future.
        return any(times) and any(at and 0 <= now - at < _SYNC_FRESH_S for at in times)

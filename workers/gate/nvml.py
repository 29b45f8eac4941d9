"""Other programs' load on one GPU.

NVML reports the share of time in which any kernel ran, so ours is subtracted from it. While we keep the GPU full that
leaves nothing, whoever else is there. Then the list of processes on the GPU decides: alone, there is nobody to hide;
with company, NVML's per-process samples say how busy it is; without those, the reading says that we cannot tell.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import pynvml

from slackwater.workers.gate.family import Family
from slackwater.workers.gate.policy import Reading

log = logging.getLogger(__name__)

_FULL = 0.9
_WINDOW_S = 1.0
"""NVML averages over 1/6 s to this long, depending on the card, and its figure can be as old again."""


class NvmlProbe:
    def __init__(
        self, uuid: str | None, busy_s: Callable[[], float], family: Family, clock: Callable[[], float] = time.time
    ) -> None:
        """`clock` gives seconds since the epoch, which is how NVML stamps its samples."""
        self._busy_s = busy_s
        self._family = family
        self._clock = clock
        self._history = deque([(clock(), busy_s())])
        self._pids: set[int] = set()
        self._handle: Any = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid or "")
            pynvml.nvmlDeviceGetUtilizationRates(self._handle)
        except pynvml.NVMLError as error:
            log.warning(
                "The GPU gives no utilization figure (%s), so queued work cannot yield to other programs.", error
            )

    def sample(self) -> Reading | None:
        if self._handle is None:
            return None
        ours = self._our_share()
        try:
            total: float = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        except pynvml.NVMLError:
            return None
        least = max(total - ours, 0.0)
        others = self._by_process() if total > least else None
        if others is None:
            return Reading(least, total, full=total > _FULL, total=total)
        return Reading(max(least, others), max(least, others), full=total > _FULL, total=total)

    def memory(self) -> tuple[int, int] | None:
        if self._handle is None:
            return None
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError:
            return None
        return memory.used, memory.total

    def _our_share(self) -> float:
        """The most that we can have added to NVML's figure, whichever window it covers.

        Any less, and the end of our own work would look like the start of someone else's.
        """
        now, history = self._clock(), self._history
        history.append((now, self._busy_s()))
        while history[1][0] <= now - 2 * _WINDOW_S:
            history.popleft()
        shares = [
            (busy_end - busy_start) / (end - start)
            for start, busy_start in history
            for end, busy_end in history
            # A short window is also a fresh one.
            if end > start and now - end <= end - start
        ]
        return min(max(shares, default=0.0), 1.0)

    def _by_process(self) -> float | None:
        """The share that other processes took, or None where NVML's view of processes cannot be trusted."""
        try:
            pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}
        except pynvml.NVMLError:
            return None
        if len(pids) == 1:
            return 0.0
        if pids != self._pids:
            self._pids = pids
            self._family.refresh()
        ours = pids & self._family.members.keys()
        if not ours:
            # In a container, NVML gives the host's process ids, or none.
            return None
        if ours == pids:
            return 0.0
        since_us = int((self._clock() - _WINDOW_S) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        except pynvml.NVMLError:
            return None
        latest = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
        return min(float(sum(share for pid, share in latest.items() if pid not in ours)) / 100, 1.0)

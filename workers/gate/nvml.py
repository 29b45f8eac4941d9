"""Other programs' load on one GPU.

NVML reports the share of time in which any kernel ran, so ours is subtracted from it. While we keep the GPU full that
leaves nothing, whoever else is there. Then the list of processes on the GPU decides. If ours is the only one, there is
no other load. Otherwise NVML's per-process samples give it. Without those, the reading gives only loose bounds.

In a container with its own PID namespace, the list leaves out other containers' processes. Their memory still counts
as in use, so the list is taken to be complete only if its processes account for that memory.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import pynvml

from slackwater.workers.gate.policy import UNLISTED_BYTES, Reading

log = logging.getLogger(__name__)

_FULL = 0.9
_WINDOW_S = 1.0
"""NVML averages over 1/6 s to this long, depending on the card, and its figure can be as old again."""


class ProcessSet(Protocol):
    @property
    def members(self) -> Mapping[int, object]:
        """Our own processes, by process id."""

    def refresh(self) -> None: ...


class NvmlProbe:
    def __init__(
        self, uuid: str | None, busy_s: Callable[[], float], own: ProcessSet, clock: Callable[[], float] = time.time
    ) -> None:
        """`clock` gives seconds since the epoch, which is how NVML stamps its samples."""
        self._busy_s = busy_s
        self._own = own
        self._clock = clock
        self._history = deque([(clock(), busy_s())])
        self._pids: set[int] = set()
        self._handle: Any = None
        self._counters: _Counters | None = None
        self._lost = False
        self._unlisted_bytes = 0
        try:
            pynvml.nvmlInit()
            self._handle = _find(uuid or "")
            pynvml.nvmlDeviceGetUtilizationRates(self._handle)
        except pynvml.NVMLError as error:
            log.warning(
                "The GPU gives no utilization figure (%s), so queued work cannot yield to other programs.", error
            )
            return
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
                self._counters = _Counters(self._handle)

    def sample(self) -> Reading | None:
        if self._handle is None:
            return None
        ours = self._our_share()
        try:
            total: float = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST and not self._lost:
                self._lost = True
                log.error("NVML has lost the GPU: it has fallen off the bus, or needs a reset.")
            return None
        self._lost = False
        least, most = max(total - ours, 0.0), total
        if total > least:
            least, most = self._narrow_by_process(least, most)
        sm_activity = self._counters.sm_activity() if self._counters else None
        return Reading(least, most, total > _FULL, total, sm_activity, self._unlisted_bytes)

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
            # NVML's figure is at most as old as its window is long.
            if end > start and now - end <= end - start
        ]
        return min(max(shares, default=0.0), 1.0)

    def _narrow_by_process(self, least: float, most: float) -> tuple[float, float]:
        """Tighter bounds on other programs' load, as far as NVML's view of processes can be trusted."""
        try:
            compute, graphics = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle), []
        except pynvml.NVMLError:
            return least, most
        with suppress(pynvml.NVMLError):  # A game or a renderer is not a compute process.
            graphics = pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle)
        if len({process.pid for process in compute}) < len(compute):  # In a container, all ids may be the same.
            return least, most
        # A process that both computes and renders is in both lists, with all of its memory in each.
        held_bytes = {process.pid: process.usedGpuMemory or 0 for process in compute + graphics}
        complete = False
        with suppress(pynvml.NVMLError):  # Unlike version 1, version 2 leaves out what the driver reserves.
            used_bytes = pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).used
            self._unlisted_bytes = max(used_bytes - sum(held_bytes.values()), 0)
            complete = self._unlisted_bytes <= UNLISTED_BYTES
        if (listed := self._listed_load(set(held_bytes))) is None:
            return least, most
        least = max(least, listed)
        return least, least if complete else max(least, most)

    def _listed_load(self, pids: set[int]) -> float | None:
        """The share that those of `pids` took which are not ours. None if NVML does not tell."""
        if len(pids) == 1:
            return 0.0
        if pids != self._pids:
            self._pids = pids
            self._own.refresh()
        ours = pids & self._own.members.keys()
        if not ours:
            # In a container, NVML gives the host's process ids, or none.
            return None
        if ours == pids:
            return 0.0
        since_us = int((self._clock() - _WINDOW_S) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        except pynvml.NVMLError:  # Having no samples is an error too, and its code may be that of success.
            return None
        if not (samples := [sample for sample in samples if sample.pid and sample.smUtil <= 100]):
            return None
        latest = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
        return min(float(sum(share for pid, share in latest.items() if pid not in ours)) / 100, 1.0)


def _find(uuid: str) -> Any:
    """CUDA gives a MIG slice's UUID without its prefix. NVML then has the slice's memory, though not its load."""
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))


class _Counters:
    """The performance counters of Hopper and later. A metric is the difference between two samples of them."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._query = query = pynvml.c_nvmlGpmMetricsGet_t(version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=1)
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        self._older, self._newer = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
        pynvml.nvmlGpmSampleGet(handle, self._older)

    def sm_activity(self) -> float | None:
        query = self._query
        try:
            query.sample1, query.sample2 = self._older, pynvml.nvmlGpmSampleGet(self._handle, self._newer)
            self._older, self._newer = self._newer, self._older
            metric = pynvml.nvmlGpmMetricsGet(query).metrics[0]
        except pynvml.NVMLError:
            return None
        return metric.value / 100 if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 100 else None

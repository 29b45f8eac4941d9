"""The load on all of a replica's devices. Each rank measures its own, and the busiest decides for the gate."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from slackwater.core.models import Device
from slackwater.core.settings import Settings
from slackwater.workers.gate.cpu import CpuProbe
from slackwater.workers.gate.nvml import NvmlProbe
from slackwater.workers.gate.policy import SAMPLE_S, Probe, Reading
from slackwater.workers.gate.processes import OwnProcesses, service_names

Load = list[float]
"""A `Reading` as the ranks' heartbeat carries it. NaN means that the device gave no figure."""

_FRESH_S = 2.0


def probe_of(device: Device, busy_s: Callable[[], float], settings: Settings, root_pid: int) -> Probe:
    if device.kind == "cuda":
        return NvmlProbe(device.uuid, busy_s, OwnProcesses(root_pid))
    return CpuProbe(OwnProcesses(root_pid, service_names(settings)))


def to_load(reading: Reading | None) -> Load:
    return [reading.least, reading.most, reading.full, reading.unlisted_bytes] if reading else [math.nan] * 4


class BackgroundProbe:
    """Samples in a thread of its own, so that a driver that hangs does not stop a rank's heartbeat."""

    def __init__(self, open_probe: Callable[[], Probe]) -> None:
        self._latest: tuple[Reading | None, float] = None, 0.0
        threading.Thread(target=self._run, args=(open_probe,), name="probe", daemon=True).start()

    def latest(self) -> Reading | None:
        reading, at = self._latest
        return reading if time.monotonic() - at < _FRESH_S else None

    def _run(self, open_probe: Callable[[], Probe]) -> None:
        probe = open_probe()
        while True:
            time.sleep(SAMPLE_S)
            self._latest = probe.sample(), time.monotonic()


class ReplicaProbe:
    """Implements `Probe` over rank 0's probe and the loads that the other ranks last reported."""

    def __init__(self, own: Probe, others: Callable[[], list[Load]]) -> None:
        self._own, self._others = own, others

    def sample(self) -> Reading | None:
        readings = [
            Reading(least, most, bool(full), unlisted_bytes=int(unlisted_bytes))
            for least, most, full, unlisted_bytes in self._others()
            if not math.isnan(least)
        ]
        if own := self._own.sample():
            readings.insert(0, own)
        if not readings:
            return None
        least, most = max(each.least for each in readings), max(each.most for each in readings)
        full, unlisted_bytes = any(each.full for each in readings), sum(each.unlisted_bytes for each in readings)
        return replace(readings[0], least=least, most=most, full=full, unlisted_bytes=unlisted_bytes)

    def memory(self) -> tuple[int, int] | None:
        return self._own.memory()

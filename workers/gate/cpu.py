"""Other programs' load on the CPUs that we may run on."""

import os
import sys
from contextlib import suppress

import psutil

from slackwater.workers.gate.policy import Reading
from slackwater.workers.gate.processes import OwnProcesses

_FULL = 0.8
_CONTENDED = 0.25
"""When our own load is past this share, a neighbour may be sharing cores with us and getting half of what it wants."""
_UNEXPLAINED = 0.05
"""Past this share, check whether the load comes from a process of ours that is new."""


class CpuProbe:
    def __init__(self, own: OwnProcesses) -> None:
        self._own = own
        self._cpus = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else range(os.cpu_count() or 1)
        self._machine = self._machine_s()
        self._ours = self._ours_s()

    def sample(self) -> Reading | None:
        (busy_before, total_before), ours_before = self._machine, self._ours
        self._machine, self._ours = self._machine_s(), self._ours_s()
        busy_s, total_s = self._machine[0] - busy_before, self._machine[1] - total_before
        if total_s <= 0:
            return None
        ours = sum(used_s - ours_before.get(pid, used_s) for pid, used_s in self._ours.items()) / total_s
        busy = busy_s / total_s
        others = min(max(busy - ours, 0.0), 1.0)
        if others > _UNEXPLAINED:
            self._own.refresh()
            if self._own.members.keys() - self._ours.keys():
                self._ours = self._ours_s()
        return Reading(others, min(2 * others, 1.0) if ours > _CONTENDED else others, full=busy > _FULL, total=busy)

    def memory(self) -> tuple[int, int] | None:
        memory = psutil.virtual_memory()
        return memory.total - memory.available, memory.total

    def _machine_s(self) -> tuple[float, float]:
        """Seconds that processes ran, and seconds there were to have. Steal and interrupts belong to no process."""
        times = psutil.cpu_times(percpu=True)
        allowed = [times[cpu] for cpu in self._cpus if cpu < len(times)]
        busy_s = sum(cpu.user + cpu.nice + cpu.system for cpu in allowed)
        return busy_s, busy_s + sum(cpu.idle + getattr(cpu, "iowait", 0.0) for cpu in allowed)

    def _ours_s(self) -> dict[int, float]:
        used_s = {}
        for pid, process in self._own.members.items():
            with suppress(psutil.Error):
                times = process.cpu_times()
                used_s[pid] = times.user + times.system
        return used_s

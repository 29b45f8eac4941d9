"""What a rank's heartbeat tells the rank's parent process."""

import os
import threading
from typing import NoReturn

from slackwater.cli.child import SendToParent
from slackwater.core.models import Device
from slackwater.core.settings import Settings
from slackwater.workers.gate.ranks import BackgroundProbe, Load, probe_of, to_load


class ParentReporter:
    """Implements `RankMonitor`."""

    def __init__(self, report: SendToParent, settings: Settings, root_pid: int, *, measures_cpu: bool = False) -> None:
        """A host's CPU is one device, so it takes only one of the host's processes to measure it."""
        self._report, self._sending = report, threading.Lock()
        self._settings, self._root_pid, self._measures_cpu = settings, root_pid, measures_cpu
        self._probe: BackgroundProbe | None = None
        self._busy_s = 0.0

    def send(self, message: object) -> None:
        with self._sending:
            self._report(message)

    def measure_load(self, device: Device, busy_s: float) -> Load:
        self._busy_s = busy_s
        if self._probe is None and (device.kind == "cuda" or self._measures_cpu):
            self._probe = BackgroundProbe(
                lambda: probe_of(device, lambda: self._busy_s, self._settings, self._root_pid)
            )
        self.send([])  # On a host without a worker, this is how the parent knows that the rank is not frozen.
        return to_load(self._probe.latest() if self._probe else None)

    def report_loads(self, loads: list[Load]) -> None:
        self.send(loads)

    def on_rank_lost(self, error: Exception) -> NoReturn:
        try:
            self.send(ConnectionError(str(error)))
        finally:
            os._exit(1)

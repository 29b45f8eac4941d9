"""Finds a rank that has died or frozen, busy or idle, and brings rank 0 the load on the other ranks' devices."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

import torch

from slackwater.core.errors import RankLost
from slackwater.core.models import Device
from slackwater.engine.execution.distributed.group import GlooGroup

HEARTBEAT_S = 0.25
LOAD_VALUES = 4

Load = list[float]
"""`LOAD_VALUES` numbers that describe the load on one device. Only the worker's gate knows their meaning."""


class RankMonitor(Protocol):
    """The part of a rank's process that deals with its parent. The heartbeat's thread makes all of the calls."""

    def measure_load(self, device: Device, busy_s: float) -> Load:
        """Called for each beat on a rank other than 0, and must not block. `busy_s` is the replica's busy time."""

    def report_loads(self, loads: list[Load]) -> None:
        """Called for each beat on rank 0, with the loads of the others."""

    def on_rank_lost(self, error: RankLost) -> None:
        """It must end the process, whose main thread may be waiting in a collective for good."""


def start_heartbeat(
    group: GlooGroup, monitor: RankMonitor, device: Device, busy_s: Callable[[], float], hang_s: float
) -> None:
    def lead() -> None:
        while True:
            loads = [group.receive(torch.empty(LOAD_VALUES), rank, hang_s).tolist() for rank in group.others]
            group.send(torch.tensor(busy_s(), dtype=torch.float64), *group.others, timeout_s=hang_s)
            monitor.report_loads(loads)

    def follow() -> None:
        # Rank 0 may be waiting for a third rank. It times out first, so that its message names the right one.
        timeout_s, replica_busy_s = hang_s + 4 * HEARTBEAT_S, torch.zeros((), dtype=torch.float64)
        load: Load = [torch.nan] * LOAD_VALUES
        while True:
            group.send(torch.tensor(load, dtype=torch.float32), 0, timeout_s=timeout_s)
            group.receive(replica_busy_s, 0, timeout_s)
            time.sleep(HEARTBEAT_S)
            load = monitor.measure_load(device, float(replica_busy_s))

    def run() -> None:
        try:
            follow() if group.rank else lead()
        except RankLost as error:
            monitor.on_rank_lost(error)

    threading.Thread(target=run, name="heartbeat", daemon=True).start()

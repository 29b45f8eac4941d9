"""What this gateway has seen of each worker: how loaded it is, and whether it answers."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from slackwater.app.directory import Directory
from slackwater.core.requests import Tier
from slackwater.store.types import Worker

_LOAD_FRESH_S = 5.0
"""How long other gateways' load on a worker is remembered. After that it gets requests again, which refresh it."""


class ReplicaTracker:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._in_flight: Counter[tuple[str, Tier]] = Counter()
        self._other_gateways_load: dict[tuple[str, Tier], tuple[int, float]] = {}
        self._suspect_until: dict[str, float] = {}
        self.cpu_calls = 0
        """Sync calls in flight on workers that compute on a CPU, which whatever else runs here would slow down."""

    def candidates(self, model: str, tried: Collection[str] = ()) -> list[Worker]:
        """The model's healthy workers or, failing those, the workers with one fault.

        The faults are an expired lease and a recently failed call.
        """
        now = time.monotonic()
        by_fault_count: tuple[list[Worker], ...] = ([], [], [])
        for worker in self._directory.workers:
            if worker.model == model and worker.id not in tried and not worker.draining:
                by_fault_count[(not worker.live) + (self._suspect_until.get(worker.id, 0) > now)].append(worker)
        return by_fault_count[0] or by_fault_count[1]

    def load(self, worker: Worker, tier: Tier) -> int:
        others, until = self._other_gateways_load.get((worker.id, tier), (0, 0.0))
        return self._in_flight[worker.id, tier] + (others if until > time.monotonic() else 0)

    def record_load(self, worker: Worker, tier: Tier, before_this_call: int) -> None:
        others = max(before_this_call - (self._in_flight[worker.id, tier] - 1), 0)
        self._other_gateways_load[worker.id, tier] = others, time.monotonic() + _LOAD_FRESH_S
        self._suspect_until.pop(worker.id, None)

    def mark_suspect(self, worker: Worker) -> None:
        """Avoid the worker for the length of one lease. By then, one that is really gone has lost its lease."""
        self._suspect_until[worker.id] = time.monotonic() + worker.lease_s

    @contextmanager
    def calling(self, worker: Worker, tier: Tier) -> Iterator[None]:
        on_cpu = worker.device.kind == "cpu" and tier is Tier.SYNC
        self._in_flight[worker.id, tier] += 1
        self.cpu_calls += on_cpu
        try:
            yield
        finally:
            self._in_flight[worker.id, tier] -= 1
            self.cpu_calls -= on_cpu

    async def prune(self) -> None:
        known = {worker.id for worker in self._directory.workers}
        self._in_flight = +self._in_flight
        self._other_gateways_load = {
            which: heard for which, heard in self._other_gateways_load.items() if which[0] in known
        }
        self._suspect_until = {id: until for id, until in self._suspect_until.items() if id in known}

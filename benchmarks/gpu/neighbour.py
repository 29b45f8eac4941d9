"""A real second process takes the device while our queued work fills it. The gate must close, and then open again."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from benchmarks.gpu.bench import Bench, Figure
from benchmarks.gpu.serving import Driver, Session
from slackwater.core.models import Controls
from slackwater.workers.gate.nvml import NvmlProbe
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State

_PATIENCE_S = 25.0
_ON_GPU = """
import torch
x = torch.ones(8192, 8192, dtype=torch.float16, device="cuda")
(x @ x).sum().item()
print(flush=True)
while True:
    (x @ x).sum().item()
"""
_IDLE = "import time; print(flush=True); time.sleep(60)"


def figures(bench: Bench, driver: Driver, on_neighbour: Callable[[int | None], None]) -> Iterator[Figure]:
    us = SimpleNamespace(members={os.getpid(): None}, refresh=lambda: None)
    session = Session(driver, 64, [], min(bench.size.bulk.requests, 64))
    probe = NvmlProbe(bench.device.uuid, lambda: session.shared_state.busy_s, us)
    gate = Gate(time.monotonic, "the report")

    def seconds_until(done: Callable[[], bool], patience_s: float = _PATIENCE_S) -> float:
        began = time.monotonic()
        while not done():
            if (now := time.monotonic()) > began + patience_s:
                return float("inf")
            while time.monotonic() < now + SAMPLE_S:
                session.engine.step() if gate.open else time.sleep(0.01)
            gate.update(probe.sample(), Controls())
        return time.monotonic() - began

    closed_s = seconds_until(lambda: gate.state is State.CLOSED, bench.size.alone_s)
    yield Figure("Times that our own work closed the gate", closed_s < float("inf"), f"{gate.reading}", most=0)
    command = [sys.executable, "-c", _IDLE if bench.where == "cpu" else _ON_GPU]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout is not None
            (starting := threading.Thread(target=neighbour.stdout.readline)).start()
            seconds_until(lambda: not starting.is_alive())
            on_neighbour(neighbour.pid)
            closed_s = seconds_until(lambda: gate.state is State.CLOSED)
            yield Figure("Seconds until a neighbour closes the gate", closed_s, f"{gate.reading}", most=_PATIENCE_S)
        finally:
            neighbour.kill()
    on_neighbour(None)
    yield Figure("Seconds until it opens again", seconds_until(lambda: gate.open), f"{gate.reading}", most=_PATIENCE_S)

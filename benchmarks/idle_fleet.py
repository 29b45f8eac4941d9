"""A real gateway and worker on SQLite, over a backend that does no work, and a watch on a process's memory."""

import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.support.services import free_port, wait_for
from tests.support.serving import SLACKWATER, environment


class Fleet(NamedTuple):
    url: str
    key: str
    gateway: subprocess.Popen[bytes]


@contextmanager
def idle_fleet(folder: Path, encoder: bool = False) -> Iterator[Fleet]:
    port, key = free_port(), secrets.token_hex()
    variables = environment(SLACKWATER_DATA_DIR=folder / "data", SLACKWATER_ADMIN_KEY=key, SLACKWATER_PORT=port)
    variables["SLACKWATER_DATABASE_URL"] = f"sqlite:///{folder / 'data' / 'slackwater.db'}"
    models, processes = ["m", "encoder"][: 1 + encoder], [subprocess.Popen([SLACKWATER, "gateway"], env=variables)]
    for model in models:
        own = {"SLACKWATER_MODEL": model, "SLACKWATER_SLOTS": "512", "SLACKWATER_DATA_DIR": str(folder / model)}
        processes.append(subprocess.Popen([sys.executable, "-m", "benchmarks.no_work"], env=variables | own))

    def ready(model: str) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health/ready?model={model}", trust_env=False).is_success
        return False

    try:
        wait_for(lambda: all(map(ready, models)))
        yield Fleet(f"http://127.0.0.1:{port}", key, processes[0])
    finally:
        for process in processes:
            process.terminate()
            process.wait()


class PeakMemory:
    """Resident bytes, looked at 50 times a second."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._stop = process, threading.Event()
        self.first = self.peak = process.memory_info().rss

    def _watch(self) -> None:
        with suppress(psutil.Error):
            while not self._stop.wait(0.02):
                self.peak = max(self.peak, self._process.memory_info().rss)

    def __enter__(self) -> "PeakMemory":
        threading.Thread(target=self._watch).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

"""A worker over the native engine, which it starts as a child of its own."""

import asyncio
import gc
import os
import pickle
import signal
import socket
from urllib.parse import urlsplit

import uvloop

from slackwater.cli.child import Child, Report
from slackwater.core.settings import Settings
from slackwater.engine.checkpoint import Checkpoint
from slackwater.engine.environment import ENGINE_ENV
from slackwater.store import Store
from slackwater.workers.backend import Backend
from slackwater.workers.gate.cpu import CpuProbe
from slackwater.workers.gate.family import Family
from slackwater.workers.gate.nvml import NvmlProbe
from slackwater.workers.gate.policy import Probe
from slackwater.workers.main import run_worker
from slackwater.workers.native import NativeBackend

_THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")


def run(report: Report, settings: Settings, checkpoint: bytes, supervisor_pid: int) -> None:
    ours, theirs = socket.socketpair()
    with theirs:
        engine = Child("engine", theirs.fileno(), fds=[theirs.fileno()], environment={**ENGINE_ENV, **os.environ})
    try:
        uvloop.run(_work(report, settings, pickle.loads(checkpoint), ours, supervisor_pid))
    finally:
        engine.reap()


async def _work(
    report: Report, settings: Settings, checkpoint: Checkpoint, engine: socket.socket, supervisor_pid: int
) -> None:
    def on_ready() -> None:
        # Without this, a full collection walks every module's objects in the middle of someone's stream.
        gc.freeze()
        report("ready")

    backend = await NativeBackend.connect(engine, checkpoint, settings)
    try:
        # Until here it held no items, so SIGTERM could simply end the process.
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        with Store(settings.store_url, settings.redis_url) as store:
            await run_worker(settings, store, backend, _probe(settings, backend, supervisor_pid), stop, on_ready)
    finally:
        await backend.close()


def _probe(settings: Settings, backend: Backend, supervisor_pid: int) -> Probe:
    if backend.device.kind == "cuda":
        return NvmlProbe(backend.device.uuid, lambda: backend.status().busy_s, Family(supervisor_pid))
    servers = [(settings.database_url, ["postgres"]), (settings.redis_url, ["redis-server", "valkey-server"])]
    local = [name for url, names in servers if url and urlsplit(url).hostname in _THIS_MACHINE for name in names]
    return CpuProbe(Family(supervisor_pid, local))

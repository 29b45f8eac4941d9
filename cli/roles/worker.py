"""A worker over the native engine, which it starts as a child of its own."""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
from dataclasses import replace

import uvloop

from slackwater.cli.child import Child, SendToParent
from slackwater.cli.roles import DRAINED, Replica
from slackwater.core.settings import Settings
from slackwater.engine.environment import ENGINE_ENV
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.store import Store
from slackwater.workers.backends.interface import Backend
from slackwater.workers.backends.native.decoder import NativeBackend
from slackwater.workers.backends.native.encoder import EncoderBackend
from slackwater.workers.backends.native.engine_client import EngineBackend
from slackwater.workers.gate.cpu import CpuProbe
from slackwater.workers.gate.nvml import NvmlProbe
from slackwater.workers.gate.policy import Probe
from slackwater.workers.gate.processes import OwnProcesses, service_names
from slackwater.workers.main import run_worker

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, replica: Replica, checkpoint: bytes, supervisor_pid: int) -> None:
    settings = replace(settings, device=replica.device, worker_port=replica.port)
    ours, theirs = socket.socketpair()
    with theirs:
        engine = Child(
            "engine", settings, theirs.fileno(), fds=[theirs.fileno()], environment={**ENGINE_ENV, **os.environ}
        )
    try:
        uvloop.run(_work(report, settings, replica, pickle.loads(checkpoint), ours, supervisor_pid))
    finally:
        engine.reap()
    report(DRAINED)


async def _work(
    report: SendToParent,
    settings: Settings,
    replica: Replica,
    checkpoint: Checkpoint | EncoderCheckpoint,
    engine: socket.socket,
    supervisor_pid: int,
) -> None:
    def on_ready() -> None:
        # Without this, a full collection walks every module's objects in the middle of someone's stream.
        gc.freeze()
        memory = (
            f", with {replica.memory_share:.0%} of the memory for models and a KV cache of {backend.kv_tokens:,} tokens"
        )
        log.info("Worker %s is ready%s.", replica.name, memory * bool(backend.kv_tokens))
        if backend.model.context_length < min(checkpoint.info.context_length, settings.context_length or 1 << 62):
            message = "That cuts the context to %s tokens. If replicas differ, give all one --context-length."
            log.info(message, f"{backend.model.context_length:,}")
        report("ready")

    backend: EngineBackend
    if isinstance(checkpoint, EncoderCheckpoint):
        backend = await EncoderBackend.connect(engine, checkpoint, settings)
    else:
        backend = await NativeBackend.connect(engine, checkpoint, settings, replica.memory_share)
    try:
        # Until here it held no items, so SIGTERM could simply end the process.
        drain = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        with Store(settings.store_url, settings.redis_url) as store:
            probe = _probe(settings, backend, supervisor_pid)
            await run_worker(settings, replica.name, store, backend, probe, drain, on_ready)
    finally:
        await backend.close()


def _probe(settings: Settings, backend: Backend, supervisor_pid: int) -> Probe:
    if backend.device.kind == "cuda":
        return NvmlProbe(backend.device.uuid, lambda: backend.status().busy_s, OwnProcesses(supervisor_pid))
    return CpuProbe(OwnProcesses(supervisor_pid, service_names(settings)))

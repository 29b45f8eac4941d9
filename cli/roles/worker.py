"""A worker over the native engine, which it starts as a child of its own."""

import asyncio
import gc
import logging
import pickle
import signal
import socket
import sys
from dataclasses import replace

import uvloop

from slackwater.cli.child import Child, SendToParent
from slackwater.cli.ranks import RankProcesses, engine_environment, rank_configs
from slackwater.cli.roles import DRAINED, Ready, Replica
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings
from slackwater.engine.execution.driver import explain_unused_gpu
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.store import Store
from slackwater.workers.backends.native.decoder import NativeBackend
from slackwater.workers.backends.native.encoder import EncoderBackend
from slackwater.workers.backends.native.engine_client import EngineBackend
from slackwater.workers.gate.ranks import Load, ReplicaProbe, probe_of
from slackwater.workers.main import run_worker

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, replica: Replica, pickled: bytes, supervisor_pid: int) -> None:
    settings, ranks = replace(settings, device=replica.device, worker_port=replica.port), RankProcesses(replica.model)
    ours, theirs = socket.socketpair()
    with theirs:
        fd = theirs.fileno()
        ranks.children[0] = Child("engine", settings, fd, supervisor_pid, fds=[fd], environment=engine_environment())
    try:
        uvloop.run(_work(report, settings, replica, pickle.loads(pickled), ours, ranks, supervisor_pid))
    except StartupError as error:
        ranks.reap()
        if ranks.engine_lost_a_rank:  # Another host restarted during the load, so this is worth another try.
            sys.exit(1)
        raise ranks.startup_error or error from None
    finally:
        ranks.reap()
    report(DRAINED)


async def _work(
    report: SendToParent,
    settings: Settings,
    replica: Replica,
    checkpoint: Checkpoint | EncoderCheckpoint,
    engine: socket.socket,
    ranks: RankProcesses,
    supervisor_pid: int,
) -> None:
    other_loads: list[Load] = []

    def on_rank_message(rank: int, message: object) -> None:
        nonlocal other_loads
        if rank == 0 and isinstance(message, list):
            other_loads = message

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
        cause = explain_unused_gpu() if backend.device.kind == "cpu" and settings.device != "cpu" else None
        report(Ready(f"Models run on the CPU, because {cause}") if cause else "ready")

    backend: EngineBackend
    if isinstance(checkpoint, EncoderCheckpoint):
        backend = await EncoderBackend.connect(engine, checkpoint, settings)
    elif replica.rank_devices:
        configs = rank_configs(settings, replica)
        ranks.start_followers(settings, replica, checkpoint, configs, supervisor_pid)
        ranks.watch_in_thread(on_rank_message)
        backend = await NativeBackend.connect(engine, checkpoint, settings, replica.memory_share, configs[0])
    else:
        backend = await NativeBackend.connect(engine, checkpoint, settings, replica.memory_share)
    try:
        # Until here it held no items, so SIGTERM could simply end the process.
        drain = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        with Store(settings.store_url, settings.redis_url) as store:
            own = probe_of(backend.device, lambda: backend.status().busy_s, settings, supervisor_pid)
            probe = ReplicaProbe(own, lambda: other_loads)
            on_use = report if replica.on_demand else None
            await run_worker(settings, replica.name, store, backend, probe, drain, on_ready, on_use)
    finally:
        ranks.expect_exit()
        await backend.close()

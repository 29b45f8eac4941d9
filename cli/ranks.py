"""A replica's ranks on this host: their processes start together, and when one ends, so do the others."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from slackwater.cli.child import Child
from slackwater.cli.network import address_for_ranks
from slackwater.cli.roles import Replica
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.settings import Settings
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.environment import ENGINE_ENV
from slackwater.engine.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

LOADED = "loaded"
"""A rank's message once it holds its part of the model."""


def engine_environment() -> dict[str, str]:
    return {**ENGINE_ENV, **os.environ}


def rank_configs(settings: Settings, replica: Replica) -> list[ParallelConfig]:
    """One for each of the replica's ranks on this host."""
    rendezvous: Path | tuple[str, int]
    if settings.master_addr and settings.nnodes > 1:
        rendezvous, address = (settings.master_addr, settings.master_port), address_for_ranks(settings)
    else:
        (folder := settings.data_dir / "devices").mkdir(exist_ok=True)
        rendezvous, address = folder / f"{hashlib.sha256(replica.name.encode()).hexdigest()[:16]}-ranks", "127.0.0.1"
        rendezvous.unlink(missing_ok=True)  # It has the addresses of the ranks that ran before.
    ranks, on_host = settings.tensor_parallel, len(replica.rank_devices)
    return [
        ParallelConfig(ranks, rank, settings.expert_parallel, rendezvous, settings.hang_s, on_host, address)
        for rank in range(settings.node_rank * on_host, (settings.node_rank + 1) * on_host)
    ]


class RankProcesses:
    def __init__(self, model: str) -> None:
        self.children: dict[int, Child] = {}
        self.startup_error: StartupError | None = None
        """Why a rank could not load, if one has said."""
        self.engine_lost_a_rank = False
        self._model = model
        self._stopping = False
        self._watcher: threading.Thread | None = None

    def start_followers(
        self, settings: Settings, replica: Replica, checkpoint: Checkpoint, configs: list[ParallelConfig], root_pid: int
    ) -> None:
        """Every rank but 0, which is the worker's engine. `root_pid` and its descendants are not neighbours."""
        for device, parallel in zip(replica.rank_devices, configs, strict=True):
            if parallel.rank:
                config = EngineConfig.of(checkpoint, replace(settings, device=device), replica.memory_share, parallel)
                self.children[parallel.rank] = Child(
                    "rank", settings, config, root_pid, environment=engine_environment()
                )

    def watch(self, on_message: Callable[[int, object], None], silence_s: float | None = None) -> None:
        """Pass on the ranks' messages until one of them ends, then kill the others.

        With `silence_s`, ranks that have loaded and then all say nothing for that long are killed too.
        """
        ranks, loaded = {child.pipe: rank for rank, child in self.children.items()}, False
        cause = f"The ranks have been silent for {silence_s} s."
        while readable := wait(list(ranks), silence_s if loaded else None):
            rank = min(ranks[pipe] for pipe in ranks if pipe in readable)
            message = self.children[rank].receive()
            if isinstance(message, SlackwaterError):
                self.startup_error = StartupError(f"Rank {rank} cannot start. {message}")
            if message is None or isinstance(message, SlackwaterError | ConnectionError):
                self.engine_lost_a_rank = rank == 0 and isinstance(message, ConnectionError)
                cause = f"Rank {rank} has exited." if message is None else str(message)
                break
            loaded |= message == LOADED
            on_message(rank, message)
        if not (self._stopping or self.startup_error):
            log.error("%s Every rank of %s on this host now stops.", cause, self._model)
        self._kill()

    def watch_in_thread(self, on_message: Callable[[int, object], None]) -> None:
        self._watcher = threading.Thread(target=self.watch, args=(on_message,), name="ranks", daemon=True)
        self._watcher.start()

    def expect_exit(self) -> None:
        self._stopping = True

    def reap(self) -> None:
        self.expect_exit()
        self._kill()
        if self._watcher:
            self._watcher.join()
        for child in self.children.values():
            child.reap()

    def _kill(self) -> None:
        for child in self.children.values():
            child.process.kill()

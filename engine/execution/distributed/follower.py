"""The loop of a rank other than 0."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch

from slackwater.core.errors import RankLost, StartupError
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.distributed.commands import CommandReceiver, Operation, step_from_arrays
from slackwater.engine.execution.distributed.heartbeat import RankMonitor
from slackwater.engine.execution.distributed.ranks import ParallelRanks
from slackwater.engine.execution.forward_pass import BoundSegment, fuse
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.execution.model_runner import ModelRunner


def run(config: EngineConfig, monitor: RankMonitor, on_loaded: Callable[[], None]) -> None:
    try:
        with torch.inference_mode():
            runner = _load(config, monitor)
            on_loaded()
            gc.freeze()
            follow(runner)
    except RankLost as error:
        monitor.on_rank_lost(error)


def follow(runner: ModelRunner) -> NoReturn:
    """Do what rank 0 says, until that raises `RankLost`."""
    ranks = runner.ranks
    assert isinstance(ranks, ParallelRanks), "a single rank has nobody to follow"
    commands, one_block = CommandReceiver(ranks.commands), runner.read_own_blocks([0])
    preemptible: deque[BoundSegment] = deque()
    while True:
        operation, arrays = commands.receive()
        with suppress(MemoryError, torch.OutOfMemoryError):  # Rank 0 gets the error too, and decides what comes next.
            match operation:
                case Operation.RUN_STEP:
                    fuse(*runner.follow(step_from_arrays(arrays)))()
                case Operation.START_STEP:
                    preemptible = deque(runner.follow(step_from_arrays(arrays)))
                    preemptible.popleft()()
                case Operation.NEXT_SEGMENT:
                    preemptible.popleft()()
                case Operation.READ_BLOCKS:
                    with ranks.all_or_none():
                        values = runner.read_own_blocks(arrays[0].tolist())
                    if ranks.rank % runner.model.config.shard.kv_replicas == 0:
                        ranks.host.send(values, 0)
                case Operation.WRITE_BLOCKS:
                    values = ranks.host.receive(one_block.new_empty(len(arrays[0]), *one_block.shape[1:]), 0)
                    with ranks.all_or_none():
                        runner.write_own_blocks(arrays[0].tolist(), values)
                case Operation.FREE_BYTES:
                    ranks.free_bytes(runner.device)


def _load(config: EngineConfig, monitor: RankMonitor) -> ModelRunner:
    try:
        return load_runner(config, monitor)
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError("Its part of the model does not fit in memory: lower --kv-cache-mb.") from None

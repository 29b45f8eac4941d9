"""The loop of a rank other than 0."""

import gc
from collections.abc import Callable, Iterator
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
            runner = load_runner(config, monitor)
            on_loaded()
            gc.freeze()
            follow(runner)
    except RankLost as error:
        monitor.on_rank_lost(error)
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError(
            f"Its part of {config.checkpoint.name} does not fit in memory: lower --kv-cache-mb."
        ) from None


def follow(runner: ModelRunner) -> NoReturn:
    """Do what rank 0 says, until that raises `RankLost`."""
    ranks = runner.ranks
    assert isinstance(ranks, ParallelRanks), "a single rank has nobody to follow"
    commands, one_block = CommandReceiver(ranks.commands), runner.read_own_blocks([0])
    preemptible: Iterator[BoundSegment] = iter(())
    while True:
        operation, arrays = commands.receive()
        match operation:
            case Operation.RUN_STEP:
                _run(fuse(*runner.follow(step_from_arrays(arrays))))
            case Operation.START_STEP:
                _run(next(preemptible := iter(runner.follow(step_from_arrays(arrays)))))
            case Operation.NEXT_SEGMENT:
                _run(next(preemptible))
            case Operation.READ_BLOCKS if ranks.rank % runner.model.config.shard.kv_replicas == 0:
                ranks.host.send(runner.read_own_blocks(arrays[0].tolist()), 0)
            case Operation.WRITE_BLOCKS:
                values = torch.empty(len(arrays[0]), *one_block.shape[1:], dtype=one_block.dtype)
                runner.write_own_blocks(arrays[0].tolist(), ranks.host.receive(values, 0))
            case Operation.FREE_BYTES:
                ranks.free_bytes(runner.device)


def _run(segment: BoundSegment) -> None:
    with suppress(MemoryError):  # Rank 0 gets it too, and tries a smaller step.
        segment()

"""A model on several ranks, each a thread of this process, over real Gloo connections."""

import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from slackwater.core.errors import RankLost
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.execution.distributed.follower import follow
from slackwater.engine.execution.loading import load_runner


@contextmanager
def on_ranks(checkpoint, ranks, expert_parallel=False, load=load_runner, **options):
    """Yields each rank's runner. All but the first are following it."""
    with tempfile.TemporaryDirectory() as folder:
        config = EngineConfig(checkpoint, Path(folder), "cpu", threads=1, kv_cache_mb=1, cpu_dtype="float32")
        config = replace(config, **options)
        if ranks == 1:
            yield [load(config)]
            return
        places = [ParallelConfig(ranks, rank, expert_parallel, Path(folder, "ranks")) for rank in range(ranks)]
        threads = ThreadPoolExecutor(ranks)
        runners = list(threads.map(lambda place: load(replace(config, parallel=place)), places, timeout=300))
        following = [threads.submit(_follow, runner) for runner in runners[1:]]
        try:
            yield runners
        finally:
            _disconnect(runners[0])
            for each in following:
                each.result(timeout=60)
            threads.shutdown()


def _follow(runner):
    try:
        with suppress(RankLost):
            follow(runner)
    finally:
        _disconnect(runner)


def _disconnect(runner):
    """As the end of its process would. A wait that times out closes all of a Gloo group's connections."""
    for group in (runner.ranks.commands, runner.ranks.host):
        with suppress(RankLost):
            group.receive(torch.empty(1), group.others[-1], timeout_s=0.001)


def record_logits(runner):
    """The logits of every token that the runner samples from now on, by request and position."""
    seen, forward_of = defaultdict(dict), runner.forward

    def recording(step):
        def record():
            for index, chunk in enumerate(chunk for chunk in step.chunks if chunk.sampling):
                seen[chunk.request_id][chunk.stop] = forward.result()[index].copy()

        forward = forward_of(step)
        forward.segments.append(record)
        return forward

    runner.forward = recording
    return seen

"""The real engine loop under load, with this process standing where its worker would."""

import itertools
import math
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gpu.bench import Bench, Figure, Workload
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution import calibration
from slackwater.engine.execution.gpu.loading import start_runner
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.loop import EngineCore
from slackwater.engine.messages import Command, LiveWork
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import Tensors
from slackwater.engine.outputs import EngineOutput, EngineStats
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.shared_state import SharedDeviceState
from slackwater.kernels.reference import ReferenceKernels

_BACKLOG_SLOTS = 64
_GREEDY = Sampling(temperature=0)


def start_engine(bench: Bench, name: str, config: ModelConfig, weights: Tensors, slots: int) -> ModelRunner:
    size, reference = bench.size, ReferenceKernels(bench.where, bench.dtype)
    engine_config = EngineConfig(
        Checkpoint(name, Path(), config, frozenset()), Path(), slots=slots, max_step_tokens=size.max_step_tokens
    )
    runner = start_runner(engine_config, weights, reference, bench.device, bench.cuda, size.buckets)
    runner.long_context = min(runner.long_context, 16 * size.max_step_tokens)
    return runner


class Session:
    """An engine with an empty cache, and the worker's end of its link."""

    def __init__(
        self, driver: "Driver", slots: int, arrivals: list[tuple[float, GenerationRequest]], backlog: int = 0
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.shared_state = SharedDeviceState(Path(folder), driver.runner.device)
        scheduler = Scheduler(BlockManager(driver.runner.blocks), driver.cost_model, slots)
        self.engine = EngineCore(scheduler, driver.runner.local_executor(), self, self.shared_state)
        self.token_times: dict[int, list[float]] = defaultdict(list)
        self.stats = EngineStats()
        self._driver, self._backlog_to_send = driver, backlog
        self._arrivals, self._unfinished = deque(arrivals), {request.id for _, request in arrivals}
        self._began = time.perf_counter()

    @property
    def now(self) -> float:
        return time.perf_counter() - self._began

    def receive(self, timeout_s: float | None) -> list[Command]:
        if timeout_s is None and self._arrivals:
            time.sleep(max(self._arrivals[0][0] - self.now, 0))
        arrived: list[Command] = [
            self._driver.request(self._driver.size.bulk, Tier.BATCH) for _ in range(self._backlog_to_send)
        ]
        self._backlog_to_send = 0
        while self._arrivals and self._arrivals[0][0] <= self.now:
            arrived.append(self._arrivals.popleft()[1])
        return arrived

    def send(self, output: EngineOutput | LiveWork) -> None:
        if isinstance(output, LiveWork):
            return
        self.stats, now = output.stats, self.now
        for token in output.tokens:
            if token.request_id in self._unfinished:
                self.token_times[token.request_id].append(now)
            if token.finish_reason:
                self._backlog_to_send += token.request_id not in self._unfinished
                self._unfinished.discard(token.request_id)

    def run(self, at_least_s: float = 0.0) -> "Session":
        while self._unfinished or self.now < at_least_s:
            self.engine.step()
        self.seconds = self.now
        return self


class Driver:
    def __init__(self, bench: Bench, runner: ModelRunner) -> None:
        self.size, self.runner = bench.size, runner
        self.cost_model = calibration.measure(runner, _BACKLOG_SLOTS)
        self._ids, self._random = itertools.count(), np.random.default_rng(0)

    def prompt(self, load: Workload) -> list[int]:
        return list(map(int, self._random.integers(0, self.runner.model.config.vocab_size, load.prompt_tokens)))

    def request(self, load: Workload, tier: Tier) -> GenerationRequest:
        length = load.prompt_tokens + load.output_tokens
        return GenerationRequest(next(self._ids), tier, b"", self.prompt(load), length, sampling=_GREEDY)

    def stream_s(self, load: Workload) -> tuple[float, float]:
        """The time to the first token, and the time per output token."""
        (token_times,) = Session(self, 1, [(0, self.request(load, Tier.SYNC))]).run().token_times.values()
        return token_times[0], (token_times[-1] - token_times[0]) / (len(token_times) - 1)

    def bulk_tokens_per_s(self) -> float:
        load = self.size.bulk
        session = Session(self, load.requests, [(0, self.request(load, Tier.BATCH)) for _ in range(load.requests)])
        return load.requests * load.output_tokens / session.run().seconds

    def coserving(self) -> Iterator[Figure]:
        """Poisson arrivals, at the rate that keeps a sync request in flight half of the time."""
        load, depth = self.size.sync, min(self.size.bulk.requests, _BACKLOG_SLOTS)
        first_s, per_token_s = self.stream_s(load)
        starts = self._random.exponential(
            (first_s + per_token_s * load.output_tokens) / math.log(2), load.requests
        ).cumsum()

        def replay(backlog: int) -> tuple[Session, dict[str, list[float]], float]:
            arrivals = [(start, self.request(load, Tier.SYNC)) for start in starts]
            session = Session(self, _BACKLOG_SLOTS, arrivals, backlog).run()
            spans = [(start, session.token_times[request.id]) for start, request in arrivals]
            latencies = {
                "first token": [token_times[0] - start for start, token_times in spans],
                "per token": [(token_times[-1] - token_times[0]) / (len(token_times) - 1) for _, token_times in spans],
            }
            busy_until = itertools.accumulate((token_times[-1] for _, token_times in spans), max, initial=0.0)
            idle_s = sum(max(start - until, 0) for start, until in zip(starts, busy_until, strict=False))
            return session, latencies, idle_s / session.seconds

        (_, empty, idle_share), (beside, loaded, _), (_, again, _) = map(replay, (0, depth, 0))
        for measure, (percentile, most) in itertools.product(empty, ((50, 1.05), (99, 1.10))):
            base, taxed, repeat = (1000 * np.percentile(each[measure], percentile) for each in (empty, loaded, again))
            detail = f"{taxed:.2f} over {base:.2f} ms; a second empty replay gave {repeat / base:.2f}"
            yield Figure(f"Sync tax, {measure}, p{percentile}", taxed / base, detail, most=most)
        alone = Session(self, _BACKLOG_SLOTS, [], depth).run(self.size.alone_s)
        beside_rate, alone_rate = (session.stats.batch_tokens / session.seconds for session in (beside, alone))
        detail = f"{beside_rate:,.0f} tokens/s, against {alone_rate:,.0f} alone and {idle_share:.0%} idle"
        yield Figure("Harvest", beside_rate / (alone_rate * idle_share), detail, least=1.0)

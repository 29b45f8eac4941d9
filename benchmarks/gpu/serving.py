"""The real engine loop under load, with this process standing where its worker would."""

import itertools
import math
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gpu.bench import Bench, Figure, Load
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.execution import calibration
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.loop import EngineCore
from slackwater.engine.messages import Command, EngineOutput, EngineStats
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.engine.shared_state import SharedDeviceState

_BACKLOG_SLOTS = 64


class Session:
    """An engine with an empty cache, and the worker's end of its link."""

    def __init__(self, driver: "Driver", slots: int, arrivals: list[tuple[float, Sequence]], backlog: int = 0) -> None:
        with tempfile.TemporaryDirectory() as folder:
            board = SharedDeviceState(Path(folder), driver.runner.device)
        scheduler = Scheduler(BlockManager(driver.runner.blocks), driver.times, slots)
        self.engine = EngineCore(scheduler, driver.runner, self, board, driver.runner.clock)
        self.stamps: dict[int, list[float]] = defaultdict(list)
        self.tally = EngineStats()
        self._driver, self._owed = driver, backlog
        self._arrivals, self._unfinished = deque(arrivals), {sequence.id for _, sequence in arrivals}
        self._began = time.perf_counter()

    @property
    def now(self) -> float:
        return time.perf_counter() - self._began

    def receive(self, timeout_s: float | None) -> list[Command]:
        if timeout_s is None and self._arrivals:
            time.sleep(max(self._arrivals[0][0] - self.now, 0))
        arrived: list[Command] = [self._driver.sequence(self._driver.size.bulk, Tier.BATCH) for _ in range(self._owed)]
        self._owed = 0
        while self._arrivals and self._arrivals[0][0] <= self.now:
            arrived.append(self._arrivals.popleft()[1])
        return arrived

    def send(self, report: EngineOutput) -> None:
        self.tally, now = report.tally, self.now
        for token in report.tokens:
            if token.sequence_id in self._unfinished:
                self.stamps[token.sequence_id].append(now)
            if token.finish_reason:
                self._owed += token.sequence_id not in self._unfinished
                self._unfinished.discard(token.sequence_id)

    def run(self, at_least_s: float = 0.0) -> "Session":
        while self._unfinished or self.now < at_least_s:
            self.engine.turn()
        self.seconds = self.now
        return self


class Driver:
    def __init__(self, bench: Bench, runner: ModelRunner) -> None:
        self.size, self.runner = bench.size, runner
        self.times = calibration.measure(runner, _BACKLOG_SLOTS)
        self._ids, self._random = itertools.count(), np.random.default_rng(0)

    def prompt(self, load: Load) -> list[int]:
        return list(map(int, self._random.integers(0, self.runner.model.config.vocab_size, load.prompt)))

    def sequence(self, load: Load, tier: Tier) -> Sequence:
        length = load.prompt + load.answer
        return Sequence(next(self._ids), tier, b"", self.prompt(load), length, sampling=Sampling(temperature=0))

    def stream_s(self, load: Load) -> tuple[float, float]:
        """To the first token, and for each after it."""
        (stamps,) = Session(self, 1, [(0, self.sequence(load, Tier.SYNC))]).run().stamps.values()
        return stamps[0], (stamps[-1] - stamps[0]) / (len(stamps) - 1)

    def bulk_tokens_per_s(self) -> float:
        load = self.size.bulk
        session = Session(self, load.requests, [(0, self.sequence(load, Tier.BATCH)) for _ in range(load.requests)])
        return load.requests * load.answer / session.run().seconds

    def coserving(self) -> Iterator[Figure]:
        """Poisson arrivals, at the rate that keeps a sync request in flight half of the time."""
        load, depth = self.size.sync, min(self.size.bulk.requests, _BACKLOG_SLOTS)
        first_s, per_token_s = self.stream_s(load)
        starts = self._random.exponential((first_s + per_token_s * load.answer) / math.log(2), load.requests).cumsum()

        def replay(backlog: int) -> tuple[Session, dict[str, list[float]], float]:
            arrivals = [(start, self.sequence(load, Tier.SYNC)) for start in starts]
            session = Session(self, _BACKLOG_SLOTS, arrivals, backlog).run()
            spans = [(start, session.stamps[sequence.id]) for start, sequence in arrivals]
            latencies = {
                "first token": [stamps[0] - start for start, stamps in spans],
                "per token": [(stamps[-1] - stamps[0]) / (len(stamps) - 1) for _, stamps in spans],
            }
            busy_until = itertools.accumulate((stamps[-1] for _, stamps in spans), max, initial=0.0)
            idle_s = sum(max(start - until, 0) for start, until in zip(starts, busy_until, strict=False))
            return session, latencies, idle_s / session.seconds

        (_, empty, idle_share), (beside, loaded, _), (_, again, _) = map(replay, (0, depth, 0))
        for measure, (percentile, most) in itertools.product(empty, ((50, 1.05), (99, 1.10))):
            base, taxed, repeat = (1000 * np.percentile(each[measure], percentile) for each in (empty, loaded, again))
            detail = f"{taxed:.2f} over {base:.2f} ms; a second empty replay gave {repeat / base:.2f}"
            yield Figure(f"Sync tax, {measure}, p{percentile}", taxed / base, detail, most=most)
        alone = Session(self, _BACKLOG_SLOTS, [], depth).run(self.size.alone_s)
        beside_rate, alone_rate = (session.tally.batch_tokens / session.seconds for session in (beside, alone))
        detail = f"{beside_rate:,.0f} tokens/s, against {alone_rate:,.0f} alone and {idle_share:.0%} idle"
        yield Figure("Harvest", beside_rate / (alone_rate * idle_share), detail, least=1.0)

"""Drives the real engine loop in this process, over a scripted link."""

import tempfile
from collections import defaultdict
from pathlib import Path

from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.execution.sampler import Sample
from slackwater.engine.loop import LAUNCHED, EngineCore
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.cost_model import CostModel
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.engine.shared_state import SharedDeviceState


class FixedTimes(CostModel):
    def observe(self, shape, seconds):
        """Real timings would make tests differ from run to run."""


def step_times(largest=64):
    """A device on which a second row costs 2% and, past four, each row costs a tenth of the first."""
    return FixedTimes([1, 4, largest], [1.0, 1.06, 1.06 + (largest - 4) / 10], [0.0] * 3, 0.0, 0.0)


def sequence(id, prompt, new_tokens, tier=Tier.BATCH, salt=b"", **sampling):
    sampling = Sampling(**{"temperature": 0} | sampling)
    return Sequence(id, tier, salt, list(prompt), len(prompt) + new_tokens, sampling=sampling, seed=sampling.seed or 0)


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def expected_answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class EchoRunner:
    """A model whose cache holds token ids and whose answer depends on all it reads back, so a wrong block shows."""

    LAYERS = 3

    def __init__(self):
        self.cells = {}
        self.steps = []
        self.layers_run = 0

    def step(self, chunks):
        self.steps.append([(chunk.sequence.id, chunk.rows) for chunk in chunks])

        def cell(layer, sequence, position):
            return layer, sequence.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        for layer in range(self.LAYERS):
            self.layers_run += 1
            for sequence, count in chunks:
                for position in range(sequence.computed, sequence.computed + count):
                    self.cells[cell(layer, sequence, position)] = (sequence.salt, sequence.tokens[position])
                seen = [self.cells[cell(layer, sequence, position)] for position in range(sequence.computed + count)]
                assert seen == [(sequence.salt, token) for token in sequence.tokens[: len(seen)]]
            yield
        return [Sample(next_token(chunk.sequence.tokens)) for chunk in chunks if chunk.sampled]


class EarlyRunner(EchoRunner):
    """The same model on a device that works on its own, so that the engine plans each step during the one before."""

    def step(self, chunks):
        prepared = [(one.computed, list(one.blocks), rows) for one, rows in chunks]
        yield
        assert all((one.computed, one.blocks, rows) == then for (one, rows), then in zip(chunks, prepared, strict=True))
        samples = yield from super().step(chunks)
        yield LAUNCHED
        return samples


class Rig:
    """An engine, and the worker's end of its link."""

    def __init__(self, runner=None, *, blocks=64, slots=4, largest=64, board_dir=None, **options):
        self.runner = runner or EchoRunner()
        self.scheduler = Scheduler(BlockManager(blocks), step_times(largest), slots)
        with tempfile.TemporaryDirectory() as folder:
            self.board = SharedDeviceState(board_dir or Path(folder), Device("cpu"))
        self.engine = EngineCore(self.scheduler, self.runner, self, self.board, **options)
        self.tokens = defaultdict(list)
        self.samples = defaultdict(list)
        self.finished = {}
        self.refused = []
        self._outbox = []

    def post(self, *commands, after_polls=0):
        """With `after_polls` of 1 or more, the commands arrive in the middle of the next step."""
        self._outbox += [[after_polls, command] for command in commands]

    def receive(self, timeout_s):
        arrived = [command for polls, command in self._outbox if polls <= 0]
        self._outbox = [[polls - 1, command] for polls, command in self._outbox if polls > 0]
        return arrived

    def send(self, report):
        self.refused += report.refused
        for token in report.tokens:
            self.tokens[token.sequence_id].append(token.sample.token_id)
            self.samples[token.sequence_id].append(token.sample)
            if token.finish_reason:
                self.finished[token.sequence_id] = token

    def turn(self, count=1):
        for _ in range(count):
            self.engine.turn()

    def drain(self, limit=20_000):
        for _ in range(limit):
            self.turn()
            if not (self._outbox or self.engine._inbox or self.scheduler.sync or self.scheduler.queued):
                return
        raise AssertionError("some sequence never finished")

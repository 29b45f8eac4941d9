"""Drives the real engine loop in this process, over a scripted link."""

import pickle
import tempfile
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np

from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.uniproc_executor import UniProcExecutor
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.loop import EngineCore
from slackwater.engine.messages import Aborted, LiveWork
from slackwater.engine.outputs import ModelRunnerOutput, PromptLogprobs, Sample
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.cost_model import CostModel
from slackwater.engine.scheduling.output import PLACEHOLDER, SamplingMetadata
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.shared_state import SharedDeviceState


class FixedCosts(CostModel):
    def observe(self, shape, seconds):
        """Real timings would make tests differ from run to run."""


def cost_model(largest=64):
    """A device on which a second token costs 2% and, past four, each token costs a tenth of the first."""
    return FixedCosts([1, 4, largest], [1.0, 1.06, 1.06 + (largest - 4) / 10], [0.0] * 3, 0.0, 0.0)


def request(id, prompt, new_tokens, tier=Tier.BATCH, salt=b"", prompt_logprobs=None, **sampling):
    sampling = Sampling(**{"temperature": 0} | sampling)
    length = len(prompt) + new_tokens
    options = {"sampling": sampling, "seed": sampling.seed or 0, "prompt_logprobs": prompt_logprobs}
    return GenerationRequest(id, tier, salt, list(prompt), length, **options)


def sampling_metadata(prompt, output=(), **sampling):
    params = Sampling(**{"temperature": 0} | sampling)
    return SamplingMetadata(params, params.seed or 0, len(prompt) + len(output), list(prompt), list(output))


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def expected_answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def expected_scores(prompt):
    """What `EchoRunner` gives as a prompt's log probabilities."""
    return [next_token(prompt[:position]) - prompt[position] for position in range(1, len(prompt))]


class EchoRunner:
    """A model whose cache holds token ids and whose answer depends on all it reads back, so a wrong block shows."""

    LAYERS = 3

    def __init__(self):
        self.cells = {}
        self.steps = []
        self.layers_run = 0
        self._last_sampled = {}

    def local_executor(self):
        return UniProcExecutor(self)

    def prepare_step(self, output, states):
        """As on a GPU, a placeholder takes whatever the step before chose, even if that token turns out to be void."""
        chunks, contexts, samples, scores = list(output.chunks), defaultdict(set), [], []

        def run_layer(layer):
            if layer == 0:
                self.steps.append([(chunk.request_id, len(chunk.token_ids)) for chunk in chunks])
                for index, chunk in enumerate(chunks):
                    if chunk.token_ids[-1] == PLACEHOLDER:
                        known = self._last_sampled[chunk.request_id]
                        chunks[index] = chunk._replace(token_ids=[*chunk.token_ids[:-1], known])
            self.layers_run += 1
            for chunk in chunks:
                places = [(layer, chunk.block_table[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(chunk.stop)]
                self.cells.update(zip(places[chunk.start :], chunk.token_ids, strict=True))
                contexts[chunk.request_id].add(tuple(self.cells[place] for place in places))
            if layer == self.LAYERS - 1:
                assert all(len(seen) == 1 for seen in contexts.values()), "the layers read different tokens"
                sampled = [chunk for chunk in chunks if chunk.sampling]
                self._last_sampled = {each.request_id: next_token(*contexts[each.request_id]) for each in sampled}
                samples.extend(map(Sample, self._last_sampled.values()))
                for chunk in (each for each in chunks if each.scoring):
                    (seen,), (start, token_ids, _) = contexts[chunk.request_id], chunk.scoring
                    assert chunk.start <= start and start + len(token_ids) <= chunk.stop
                    own = np.array([next_token(seen[:at]) - each for at, each in enumerate(token_ids, start + 1)])
                    scores.append(PromptLogprobs(chunk.request_id, own, *np.zeros((2, len(own), 0))))

        return ForwardPass(
            [partial(run_layer, layer) for layer in range(self.LAYERS)], lambda: ModelRunnerOutput(samples, scores)
        )


class LateExecutor(UniProcExecutor):
    """Like a device behind a wire: it gets a step as bytes, and runs nothing until someone waits for a result."""

    def __init__(self, runner):
        super().__init__(runner)
        self.launched = deque()
        self.submitted_early = 0

    def submit(self, output):
        self.submitted_early += bool(self.launched)
        return LateExecution(self._runner.prepare_step(pickle.loads(pickle.dumps(output)), self._states), self.launched)


class LateExecution:
    device_s = 0.0

    def __init__(self, forward, launched):
        self._forward, self._launched, self._segments = forward, launched, deque(forward.segments)

    def run_segment(self):
        self._launched.append((self, self._segments.popleft()))
        return bool(self._segments)

    def done(self):
        return False

    def wait_until_nearly_done(self):
        pass

    def result(self):
        while any(execution is self for execution, _ in self._launched):
            self._launched.popleft()[1]()
        return self._forward.result()


class Rig:
    """An engine, and the worker's end of its link."""

    def __init__(self, runner=None, *, late=False, blocks=64, slots=4, largest=64, scheduler=None, **options):
        self.runner = runner or EchoRunner()
        self.executor = LateExecutor(self.runner) if late else self.runner.local_executor()
        masks = [options["grammars"].has_mask] if "grammars" in options else []
        self.scheduler = scheduler or Scheduler(BlockManager(blocks), cost_model(largest), slots, *masks)
        self.scheduler.record_time = lambda *_: None  # Real timings would make tests differ from run to run.
        with tempfile.TemporaryDirectory() as folder:
            self.shared_state = SharedDeviceState(options.pop("shared_state_dir", Path(folder)), Device("cpu"))
        self.engine = EngineCore(self.scheduler, self.executor, self, self.shared_state, **options)
        self.tokens = defaultdict(list)
        self.samples = defaultdict(list)
        self.prompt_logprobs = defaultdict(list)
        self.prompt_tops = defaultdict(list)
        self.finished = {}
        self.ended = {}
        self.refused = []
        self.live_work = False
        self._outbox = []

    def post(self, *commands, after_polls=0):
        """With `after_polls` of 1 or more, the commands arrive in the middle of the next step."""
        self._outbox += [[after_polls, command] for command in commands]

    def receive(self, timeout_s):
        arrived = [command for polls, command in self._outbox if polls <= 0]
        self._outbox = [[polls - 1, command] for polls, command in self._outbox if polls > 0]
        return arrived

    def send(self, output):
        if isinstance(output, LiveWork):
            self.live_work = output.running
            return
        if isinstance(output, Aborted):
            return
        self.refused += output.refused
        self.ended.update(output.ended)
        for token in output.tokens:
            if isinstance(token, PromptLogprobs):
                assert not self.tokens.get(token.request_id), "a prompt's log probabilities come before any token"
                self.prompt_logprobs[token.request_id] += token.logprobs.tolist()
                self.prompt_tops[token.request_id] += zip(token.top_token_ids, token.top_logprobs, strict=True)
                continue
            self.tokens[token.request_id].append(token.sample.token_id)
            self.samples[token.request_id].append(token.sample)
            if token.finish_reason:
                self.finished[token.request_id] = token

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def drain(self, limit=20_000):
        for _ in range(limit):
            self.step()
            unfinished = getattr(self.scheduler, "sequences", self.scheduler.has_sync or self.scheduler.has_queued)
            if not (self._outbox or self.engine._inbox or self.engine._in_flight or unfinished):
                return
        raise AssertionError("some request never finished")

"""Fills the cost model by timing real steps at start-up. This also compiles and warms every kernel."""

import random
import time
from collections import deque
from itertools import accumulate, cycle, islice

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Sampling
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.output import Chunk, SamplingMetadata, SchedulerOutput, Scoring
from slackwater.engine.scheduling.policy import StepKind

_STEP_SIZES = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 192, 512, 1024, 2048, 4096)
_ROUNDS, _BUDGET_S = 5, 2.0  # Each entry is the least of several rounds, as many as the time allows.
_LEAST_GPU_ROUNDS = 4  # The first also loads cuBLAS's kernels and allocates memory for each size.
_PREFILL_TOKENS = 48  # the size of the chunk that is timed at a long context
# The first tokens of all sequences go to nearly the same experts, so steps with no context would look too cheap.
_SHORT_CONTEXT = 16
_GREEDY = Sampling(temperature=0)
_random = random.Random(0)


def measure(runner: ModelRunner, slots: int) -> CostModel:
    graphs, largest = runner.graph_sizes(), runner.limits.step_tokens
    jumps = (size + over for size in graphs for over in (0, 1))
    sizes = [size for size in sorted({*_STEP_SIZES, *jumps, largest}) if size <= largest]
    context, prefill = runner.long_context, min(_PREFILL_TOKENS, sizes[-1])
    lone_steps = ((context, 1), (context, prefill), (_SHORT_CONTEXT, prefill))
    scoring = _SHORT_CONTEXT, min(runner.max_scored, sizes[-1]), 1, runner.max_scored
    _time_s(runner, 0, 1, 1)
    rounds: list[list[float]] = []
    began = time.perf_counter()
    least = _LEAST_GPU_ROUNDS if runner.device.kind == "cuda" else 1

    def has_time() -> bool:
        return (time.perf_counter() - began) * (len(rounds) + 1) <= _BUDGET_S * len(rounds)

    while len(rounds) < _ROUNDS and (len(rounds) < least or has_time()):
        short = [part for size in sizes for part in _time_s(runner, _SHORT_CONTEXT, size, min(size, slots))]
        lone = [_time_s(runner, cached, size, 1)[0] for cached, size in lone_steps]
        rounds.append([*short, *lone, sum(_time_s(runner, *scoring))])
    *short, long_decode_s, long_prefill_s, short_prefill_s, scoring_s = map(min, zip(*rounds, strict=True))
    layers_s, output_s = (list(accumulate(short[part::2], max)) for part in (0, 1))
    output_s = [seconds * max(1, size / slots) for size, seconds in zip(sizes, output_s, strict=True)]

    decode_s = max(0, long_decode_s - layers_s[0]) / (context - _SHORT_CONTEXT)
    prefill_s = max(0, long_prefill_s - short_prefill_s) / (context - _SHORT_CONTEXT)
    kv_pair_s = max(0, prefill_s - decode_s) / (prefill - 1)
    kv_read_s = max(0, decode_s - kv_pair_s)
    for index, size in enumerate(sizes):  # The table leaves out attention, which `predict_s` adds.
        shape = dummy_batch(runner.blocks, _SHORT_CONTEXT, size, min(size, slots)).shape
        layers_s[index] = max(layers_s[index] - shape.kv_reads * kv_read_s - shape.kv_pairs * kv_pair_s, layers_s[0])
    model = CostModel(sizes, layers_s, output_s, kv_read_s, kv_pair_s, graph_tokens=max(graphs, default=0))
    shape = dummy_batch(runner.blocks, *scoring[:3], scored=runner.max_scored).shape
    # Whatever the noise, scoring a token is taken to cost at least what sampling it would.
    model.scored_s = max((scoring_s - model.predict_s(shape)) / max(shape.scored, 1), output_s[-1] / sizes[-1])
    model.max_scored = runner.max_scored
    return model


def _time_s(runner: ModelRunner, context: int, tokens: int, sequences: int, scored: int = 0) -> tuple[float, float]:
    """Seconds in the layers, and in the output layer and sampling."""
    output = dummy_batch(runner.blocks, context, tokens, sequences, scored=scored)
    for chunk in output.chunks:  # Equal tokens would share their experts, and a step costs more the more it touches.
        chunk.token_ids[:] = _random.choices(range(runner.model.config.vocab_size), k=len(chunk.token_ids))
    execution = runner.local_executor().submit(output)
    before_last_segments: deque[float] = deque(maxlen=runner.output_segments(sequences))
    while execution.run_segment():
        before_last_segments.append(execution.device_s)
    execution.result()
    layers_s = before_last_segments[0] if before_last_segments else execution.device_s
    return layers_s, execution.device_s - layers_s


def dummy_batch(
    blocks: int, context: int, tokens: int, sequences: int, params: Sampling = _GREEDY, scored: int = 0
) -> SchedulerOutput:
    """A sync step of `tokens` spread over `sequences`, each sampled, and each with `context` tokens cached.

    The sequences share KV blocks only if there are too few. Up to `scored` of their other tokens are scored.
    """
    chunks, shape, free = [], BatchShape(), cycle(range(blocks))
    for index in range(sequences):
        count = len(range(index, tokens, sequences))
        block_table = list(islice(free, -(-(context + count) // BLOCK_TOKENS)))
        sampling = SamplingMetadata(params, 0, context + count, [0], [])
        own_scored = min(count - 1, scored - shape.scored)
        scoring = Scoring(context, [0] * own_scored, 1) if own_scored else None
        chunks.append(Chunk(index, context, [0] * count, block_table, sampling, scoring))
        shape = shape.plus(context, count, True, own_scored)
    return SchedulerOutput(0, StepKind.SYNC, chunks, shape, shape)

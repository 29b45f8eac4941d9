"""Fill the table of step times by timing real steps at start-up. This also compiles and warms every kernel."""

import time
from itertools import accumulate, cycle, islice

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.scheduler import Chunk
from slackwater.engine.scheduling.sequence import Sequence

_ROWS = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 192, 512, 2048)
_ROUNDS, _BUDGET_S = 5, 2.0  # each entry is the least of several rounds, as many as the time allows
_LONG_ROWS = 48
_GREEDY = Sampling(temperature=0)


def measure(runner: ModelRunner, slots: int) -> CostModel:
    rows = [count for count in sorted({*_ROWS, *runner.edges()}) if count <= runner.largest_step]
    context, long_rows = runner.long_context, min(_LONG_ROWS, rows[-1])
    _time_s(runner, 0, 1, 1)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _BUDGET_S
    while len(rounds) < _ROUNDS and time.perf_counter() < deadline:
        short = [part for count in rows for part in _time_s(runner, 0, count, min(count, slots))]
        rounds.append([*short, *(_time_s(runner, context, count, 1)[0] for count in (1, long_rows))])
    *short, long_decode_s, long_prefill_s = map(min, zip(*rounds, strict=True))
    layers_s, output_s = (list(accumulate(short[part::2], max)) for part in (0, 1))
    output_s = [seconds * max(1, count / slots) for count, seconds in zip(rows, output_s, strict=True)]

    decode_s = max(0, long_decode_s - layers_s[0]) / context
    prefill_s = max(0, long_prefill_s - layers_s[rows.index(long_rows)]) / context
    kv_pair_s = max(0, prefill_s - decode_s) / (long_rows - 1)
    for index, count in enumerate(rows):  # the table leaves out attention, which `predict_s` adds
        pairs_s = BatchShape().plus(0, count // min(count, slots), False).kv_pairs * min(count, slots) * kv_pair_s
        layers_s[index] = max(layers_s[index] - pairs_s, layers_s[0])
    return CostModel(rows, layers_s, output_s, max(0, decode_s - kv_pair_s), kv_pair_s)


def _time_s(runner: ModelRunner, context: int, rows: int, sequences: int) -> tuple[float, float]:
    return runner.time_s(dummy_batch(runner.blocks, context, rows, sequences))


def dummy_batch(
    blocks: int, context: int, rows: int, sequences: int, sampling: Sampling = _GREEDY, tier: Tier = Tier.SYNC
) -> list[Chunk]:
    """`rows` spread over `sequences` that each have `context` tokens cached. They share blocks only if they must."""
    chunks, free = [], cycle(range(blocks))
    for index in range(sequences):
        count = len(range(index, rows, sequences))
        sequence = Sequence(index, tier, b"", [0] * (context + count), 0, sampling=sampling)
        sequence.computed, sequence.blocks = context, list(islice(free, -(-(context + count) // BLOCK_TOKENS)))
        chunks.append(Chunk(sequence, count))
    return chunks

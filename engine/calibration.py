"""Fill the table of step times by timing real steps at start-up. This also compiles and warms every kernel."""

import time
from collections import deque
from itertools import accumulate

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Sampling, Tier
from slackwater.engine.runner import Runner
from slackwater.engine.scheduler import Chunk
from slackwater.engine.sequence import Sequence
from slackwater.engine.step_times import Shape, StepTimes

_ROWS = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 192, 512, 2048)
_LARGEST_STEP = {"cpu": 192, "cuda": 2048}
_ROUNDS, _BUDGET_S = 5, 2.0  # each entry is the least of several rounds, as many as the time allows
_LONG_CONTEXT, _LONG_ROWS = 1024, 48


def measure(runner: Runner, slots: int) -> StepTimes:
    rows = [count for count in _ROWS if count <= _LARGEST_STEP[runner.device.kind]]
    _time_s(runner, 0, 1, 1)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _BUDGET_S
    while len(rounds) < _ROUNDS and time.perf_counter() < deadline:
        short = [part for count in rows for part in _time_s(runner, 0, count, min(count, slots))]
        rounds.append([*short, *(_time_s(runner, _LONG_CONTEXT, count, 1)[0] for count in (1, _LONG_ROWS))])
    *short, long_decode_s, long_prefill_s = map(min, zip(*rounds, strict=True))
    layers_s, output_s = (list(accumulate(short[part::2], max)) for part in (0, 1))
    output_s = [seconds * max(1, count / slots) for count, seconds in zip(rows, output_s, strict=True)]

    decode_s = max(0, long_decode_s - layers_s[0]) / _LONG_CONTEXT
    prefill_s = max(0, long_prefill_s - layers_s[rows.index(_LONG_ROWS)]) / _LONG_CONTEXT
    kv_pair_s = max(0, prefill_s - decode_s) / (_LONG_ROWS - 1)
    for index, count in enumerate(rows):  # the table leaves out attention, which `predict_s` adds
        pairs_s = Shape().plus(0, count // min(count, slots), False).kv_pairs * min(count, slots) * kv_pair_s
        layers_s[index] = max(layers_s[index] - pairs_s, layers_s[0])
    return StepTimes(rows, layers_s, output_s, max(0, decode_s - kv_pair_s), kv_pair_s)


def _time_s(runner: Runner, context: int, rows: int, sequences: int) -> tuple[float, float]:
    """Seconds in the layers, and in the output layer and sampling, for `rows` spread over `sequences`."""
    chunks = []
    for index in range(sequences):
        count = len(range(index, rows, sequences))
        blocks = [(index + block) % runner.blocks for block in range(-(-(context + count) // BLOCK_TOKENS))]
        sequence = Sequence(index, Tier.BATCH, b"", [0] * (context + count), 0, sampling=Sampling(temperature=0))
        sequence.computed, sequence.blocks = context, blocks
        chunks.append(Chunk(sequence, count))
    started = time.perf_counter()
    # A step yields after its last layer and then before each sample.
    last_yields = deque((time.perf_counter() for _ in runner.step(chunks)), maxlen=sequences + 1)
    return last_yields[0] - started, time.perf_counter() - last_yields[0]

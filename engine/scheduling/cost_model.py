"""Predicts a step's time from measurements: cost is not linear in tokens, and differs by device and model."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from slackwater.core.settings import DEFAULT_SLOTS

# How far one real step moves the device's `slowdown` and the table's entries, and the largest error that it counts as.
_SLOWDOWN_RATE, _SLOWDOWN_MAX_ERROR = 0.5, 0.5
_TABLE_RATE, _TABLE_MAX_ERROR = 0.02, 0.1


class BatchShape(NamedTuple):
    """The sizes that a step's time depends on."""

    tokens: int = 0
    sampled: int = 0
    """Tokens that go through the output layer."""
    kv_reads: int = 0
    """Cached tokens that attention reads from memory: each sequence's context, once."""
    kv_pairs: int = 0
    """Query-key pairs that attention multiplies."""
    scored: int = 0
    """Prompt tokens that also go through the output layer, for their log probabilities."""

    def plus(self, computed: int, count: int, sampled: bool, scored: int = 0) -> "BatchShape":
        """This step with `count` more tokens of a sequence that has `computed` already."""
        reads, pairs = self.kv_reads + computed, self.kv_pairs + count * (computed + count // 2)
        return BatchShape(self.tokens + count, self.sampled + sampled, reads, pairs, self.scored + scored)

    def plus_decodes(self, count: int, context: int) -> "BatchShape":
        """This step with a token of `count` more sequences, which have computed `context` tokens in all."""
        reads, pairs = self.kv_reads + context, self.kv_pairs + context
        return BatchShape(self.tokens + count, self.sampled + count, reads, pairs, self.scored)


@dataclass(slots=True)
class CostModel:
    tokens: list[int]
    """The step sizes that were measured, ascending from 1. Past the last, a token gets no cheaper."""
    layers_s: list[float]
    """The time in the model's layers at each size, with next to no context."""
    output_s: list[float]
    """The time in the output layer and sampling, when that many tokens are sampled."""
    kv_read_s: float
    kv_pair_s: float
    slowdown: float = 1.0
    """How much slower the whole device now is than the table, from heat or another program."""
    graph_tokens: int = 0
    """Steps of up to this many tokens run in CUDA graphs, so their cost rises in jumps."""
    scored_s: float = 0.0
    """What a prompt token's log probability adds, once the output layer's weights are being read."""
    max_scored: int = DEFAULT_SLOTS
    """The most prompt tokens that a step may score. It bounds the memory of their logits."""

    def up_to(self, tokens: int) -> "CostModel":
        """Without the sizes above `tokens`."""
        kept = slice(bisect_right(self.tokens, tokens))
        return replace(self, tokens=self.tokens[kept], layers_s=self.layers_s[kept], output_s=self.output_s[kept])

    def predict_s(self, shape: BatchShape) -> float:
        seconds = shape.kv_reads * self.kv_read_s + shape.kv_pairs * self.kv_pair_s + shape.scored * self.scored_s
        for table, tokens in ((self.layers_s, shape.tokens), (self.output_s, shape.sampled or min(shape.scored, 1))):
            if tokens:
                seconds += sum(table[index] * weight for index, weight in self._interpolation(tokens))
        return seconds * self.slowdown

    def observe(self, shape: BatchShape, seconds: float) -> None:
        """Move the model toward a real step's time, since clocks, heat and other programs change after start-up."""
        error = seconds / self.predict_s(shape) - 1
        self.slowdown *= 1 + _SLOWDOWN_RATE * max(-_SLOWDOWN_MAX_ERROR, min(_SLOWDOWN_MAX_ERROR, error))
        table_error = max(-_TABLE_MAX_ERROR, min(_TABLE_MAX_ERROR, error))
        for index, weight in self._interpolation(shape.tokens):
            self.layers_s[index] *= 1 + _TABLE_RATE * min(weight, 1) * table_error
        self.layers_s = list(accumulate(self.layers_s, max))

    def _interpolation(self, tokens: int) -> list[tuple[int, float]]:
        """The table's entries and their weights: linear between entries, proportional past the last."""
        above = bisect_left(self.tokens, tokens)
        if above == len(self.tokens):
            return [(above - 1, tokens / self.tokens[-1])]
        if self.tokens[above] == tokens:
            return [(above, 1.0)]
        share = (tokens - self.tokens[above - 1]) / (self.tokens[above] - self.tokens[above - 1])
        return [(above - 1, 1 - share), (above, share)]

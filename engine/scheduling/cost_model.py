"""How long a step will take, from measurement: cost is not linear in rows, and differs by device and model."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_SPEED_RATE, _SHAPE_RATE = 0.5, 0.02
_STALL, _OUTLIER = 0.5, 0.1  # the most error that one step counts for, toward the speed and toward the shape


class BatchShape(NamedTuple):
    rows: int = 0
    sampled: int = 0
    """Rows that go through the output layer."""
    kv_reads: int = 0
    """Cached tokens that attention reads from memory: each sequence's context, once."""
    kv_pairs: int = 0
    """Query-key pairs that attention multiplies."""

    def plus(self, computed: int, count: int, sampled: bool) -> "BatchShape":
        """This step with `count` more tokens of a sequence that has `computed` already."""
        pairs = count * (computed + count // 2)
        return BatchShape(self.rows + count, self.sampled + sampled, self.kv_reads + computed, self.kv_pairs + pairs)


@dataclass(slots=True)
class CostModel:
    rows: list[int]
    """Ascending from 1. The last is the largest step worth running: beyond it a row gets no cheaper."""
    layers_s: list[float]
    """By `rows`, with next to no context."""
    output_s: list[float]
    """The output layer and sampling, by `rows`."""
    kv_read_s: float
    kv_pair_s: float
    slowdown: float = 1.0
    """Of the whole device, against the table. It takes up a neighbour or a hot day, which would warp the table."""

    def predict_s(self, shape: BatchShape) -> float:
        seconds = shape.kv_reads * self.kv_read_s + shape.kv_pairs * self.kv_pair_s
        for table, rows in ((self.layers_s, shape.rows), (self.output_s, shape.sampled)):
            if rows:
                seconds += sum(table[index] * weight for index, weight in self._neighbours(rows))
        return seconds * self.slowdown

    def observe(self, shape: BatchShape, seconds: float) -> None:
        """Move the table toward a real step, since clocks, heat and neighbours change after start-up."""
        error = seconds / self.predict_s(shape) - 1
        self.slowdown *= 1 + _SPEED_RATE * max(-_STALL, min(_STALL, error))
        for index, weight in self._neighbours(shape.rows):
            self.layers_s[index] *= 1 + _SHAPE_RATE * min(weight, 1) * max(-_OUTLIER, min(_OUTLIER, error))
        self.layers_s = list(accumulate(self.layers_s, max))

    def _neighbours(self, rows: int) -> list[tuple[int, float]]:
        """The table's entries and their weights: linear between entries, proportional past the last."""
        above = bisect_left(self.rows, rows)
        if above == len(self.rows):
            return [(above - 1, rows / self.rows[-1])]
        if self.rows[above] == rows:
            return [(above, 1.0)]
        share = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        return [(above - 1, 1 - share), (above, share)]

"""Which part of a model one rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

from slackwater.kernels.interface import GROUP_MULTIPLE


class Part(NamedTuple):
    """One of several nearly equal parts of a dimension, which is cut only at multiples of `unit`."""

    number: int = 0
    of: int = 1
    unit: int = 1

    def within(self, size: int) -> range:
        units = -(-size // self.unit)
        start, stop = (units * number // self.of * self.unit for number in (self.number, self.number + 1))
        return range(start, min(stop, size))


WHOLE = Part()


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    expert_parallel: bool = False
    kv_replicas: int = 1
    """How many ranks hold each KV head. It is above 1 when there are fewer KV heads than ranks."""
    grouped_scales: bool = False
    """Adjacent inputs may share a scale, so a feed-forward network cannot be cut just anywhere."""

    @property
    def part(self) -> Part:
        """Of the query heads, and of the vocabulary."""
        return Part(self.rank, self.ranks)

    @property
    def kv_heads(self) -> Part:
        return Part(self.rank // self.kv_replicas, self.ranks // self.kv_replicas)

    @property
    def mlp_width(self) -> Part:
        return Part(self.rank, self.ranks, GROUP_MULTIPLE if self.grouped_scales else 1)

    @property
    def experts(self) -> Part:
        return self.part if self.expert_parallel else WHOLE

    @property
    def expert_width(self) -> Part:
        return WHOLE if self.expert_parallel else self.mlp_width

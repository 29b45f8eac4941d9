"""Which KV block holds what. The tensors themselves belong to the model."""

from collections import OrderedDict
from dataclasses import dataclass

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.scheduling.sequence import Sequence

SESSION_S = 300.0
"""How long after a sync request its cached prefix is protected from queued work."""


@dataclass(slots=True)
class Block:
    users: int = 0
    hash: bytes | None = None
    protected_until: float = 0.0


class BlockManager:
    """A block that no sequence uses is in exactly one of three pools, which are drawn on in this order:

    empty      holds nothing worth keeping
    cached     a reusable prefix, least recently used first
    protected  the same, of a live sync session. At most half of all blocks, so that queued work can always run.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = [Block() for _ in range(blocks)]
        self._by_hash: dict[bytes, int] = {}
        self._empty = list(reversed(range(blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._protected: OrderedDict[int, None] = OrderedDict()
        self._now = 0.0

    @property
    def spare(self) -> int:
        """Blocks that can be had without harm to a live session."""
        return len(self._empty) + len(self._cached)

    @property
    def unused(self) -> int:
        return self.spare + len(self._protected)

    def age(self, now: float) -> None:
        """Take protection from the sessions that have gone quiet, and from the oldest when there are too many."""
        self._now = now
        while self._protected:
            oldest = next(iter(self._protected))
            if self.blocks[oldest].protected_until > now and 2 * len(self._protected) <= len(self.blocks):
                break
            del self._protected[oldest]
            self.blocks[oldest].protected_until = 0.0
            self._cached[oldest] = None

    def adopt(self, sequence: Sequence) -> None:
        """Advance a sequence over every next block that is already computed."""
        while (wanted := sequence.next_shareable_hash()) and (index := self._by_hash.get(wanted)) is not None:
            self.blocks[index].users += 1
            self._cached.pop(index, None)
            self._protected.pop(index, None)
            own = sequence.computed // BLOCK_TOKENS
            self._release(sequence.blocks[own:])  # set aside for a step that was dropped
            sequence.blocks[own:] = [index]
            sequence.computed += BLOCK_TOKENS

    def shortfall(self, sequence: Sequence, count: int) -> int:
        """How many more blocks the sequence needs before it can compute `count` tokens."""
        return -(-(sequence.computed + count) // BLOCK_TOKENS) - len(sequence.blocks)

    def grow(self, sequence: Sequence, count: int) -> None:
        for _ in range(self.shortfall(sequence, count)):
            index = self._empty.pop() if self._empty else (self._cached or self._protected).popitem(last=False)[0]
            if forgotten := self.blocks[index].hash:
                del self._by_hash[forgotten]
            self.blocks[index] = Block(users=1)
            sequence.blocks.append(index)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are computed, and offer the blocks that they filled to others."""
        first = sequence.computed // BLOCK_TOKENS
        sequence.computed += count
        for position in range(first, sequence.computed // BLOCK_TOKENS):
            name, index = sequence.block_hash(position), sequence.blocks[position]
            if self._by_hash.setdefault(name, index) == index:
                self.blocks[index].hash = name

    def release(self, sequence: Sequence) -> None:
        if sequence.sync:
            for index in sequence.blocks:
                self.blocks[index].protected_until = self._now + SESSION_S
        self._release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _release(self, indices: list[int]) -> None:
        for index in reversed(indices):  # a prefix loses its tail first; without its head it is worth nothing
            block = self.blocks[index]
            block.users -= 1
            if block.users:
                continue
            if block.hash is None:
                self._empty.append(index)
            else:
                (self._protected if block.protected_until > self._now else self._cached)[index] = None

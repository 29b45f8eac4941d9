"""Which KV block holds what, and the prefix cache. The tensors themselves belong to the model runner."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.scheduling.sequence import Sequence

SESSION_S = 300.0
"""How long after a sync request its cached prefix is protected from queued work."""


@dataclass(slots=True)
class Block:
    ref_count: int = 0
    hash: bytes | None = None
    protected_until: float = 0.0


class BlockManager:
    """A free block, which no sequence uses, is in exactly one of three pools. Allocation takes from them in this order:

    empty      holds nothing worth keeping
    cached     holds a reusable prefix; the least recently used is evicted first
    protected  holds the prefix of a recent sync request. At most half of all blocks, so that queued work can run.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = [Block() for _ in range(blocks)]
        self._by_hash: dict[bytes, int] = {}
        self._empty = list(reversed(range(blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._protected: OrderedDict[int, None] = OrderedDict()
        self._now = 0.0

    @property
    def num_free(self) -> int:
        return self.num_unprotected + len(self._protected)

    @property
    def num_unprotected(self) -> int:
        """Free blocks that can be allocated without evicting the prefix of a recent sync request."""
        return len(self._empty) + len(self._cached)

    def expire_protection(self, now: float) -> None:
        """Unprotect the blocks of sessions that have gone quiet, and the oldest blocks when too many are protected."""
        self._now = now
        while self._protected:
            oldest = next(iter(self._protected))
            if self.blocks[oldest].protected_until > now and 2 * len(self._protected) <= len(self.blocks):
                break
            del self._protected[oldest]
            self.blocks[oldest].protected_until = 0.0
            self._cached[oldest] = None

    def match_prefix(self, sequence: Sequence) -> None:
        """Give a sequence each of its next blocks that the prefix cache holds, and count their tokens as computed."""
        position, matched = sequence.computed // BLOCK_TOKENS, []
        while (wanted := sequence.next_cacheable_hash()) and (index := self._by_hash.get(wanted)) is not None:
            self.blocks[index].ref_count += 1
            self._cached.pop(index, None)
            self._protected.pop(index, None)
            matched.append(index)
            sequence.computed += BLOCK_TOKENS
        if matched:
            self._free(sequence.block_table[position:])  # These were allocated for a step that was then dropped.
            sequence.block_table = sequence.block_table[:position] + matched

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that have these hashes, up to the first that the prefix cache lacks."""
        return [self._by_hash[name] for name in takewhile(self._by_hash.__contains__, hashes)]

    def blocks_needed(self, sequence: Sequence, count: int) -> int:
        """How many more blocks the sequence needs before it can compute `count` tokens."""
        return -(-(sequence.computed + count) // BLOCK_TOKENS) - len(sequence.block_table)

    def allocate(self, sequence: Sequence, count: int) -> None:
        """Give the sequence room for `count` more tokens. The caller has made sure that enough blocks are free."""
        allocated = []
        for _ in range(self.blocks_needed(sequence, count)):
            index = self._empty.pop() if self._empty else (self._cached or self._protected).popitem(last=False)[0]
            if evicted := self.blocks[index].hash:
                del self._by_hash[evicted]
            self.blocks[index] = Block(ref_count=1)
            allocated.append(index)
        if allocated:
            sequence.block_table = sequence.block_table + allocated

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are computed, and put the blocks that they filled in the prefix cache."""
        first = sequence.computed // BLOCK_TOKENS
        sequence.computed += count
        for position in range(first, sequence.computed // BLOCK_TOKENS):
            name, index = sequence.block_hash(position), sequence.block_table[position]
            if self._by_hash.setdefault(name, index) == index:
                self.blocks[index].hash = name

    def free(self, sequence: Sequence) -> None:
        if sequence.sync:
            for index in sequence.block_table:
                self.blocks[index].protected_until = self._now + SESSION_S
        self._free(sequence.block_table)
        sequence.block_table, sequence.computed = [], 0

    def _free(self, indices: list[int]) -> None:
        for index in reversed(indices):  # The tail of a prefix is evicted first: without its head, nothing matches it.
            block = self.blocks[index]
            block.ref_count -= 1
            if block.ref_count:
                continue
            if block.hash is None:
                self._empty.append(index)
            else:
                (self._protected if block.protected_until > self._now else self._cached)[index] = None

"""The KV blocks that a decode replica holds for prompts that a prefill replica is computing."""

from collections.abc import Callable

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.fair_share import blocks_by_account
from slackwater.engine.scheduling.sequence import Sequence


class Imports:
    """Each import is a sequence that is never scheduled. It holds its prompt's blocks so that none is evicted early.

    An import takes blocks from queued work, and loses its own to any sync request that needs them.
    """

    def __init__(self, block_manager: BlockManager, preempt_queued: Callable[[], bool]) -> None:
        """`preempt_queued` frees the blocks of one queued sequence, and returns False if there was none."""
        self._block_manager = block_manager
        self._preempt_queued = preempt_queued
        self._sequences: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def start(self, request: GenerationRequest) -> list[bytes]:
        """Returns the hash of every block that the prefix cache could supply for the prompt."""
        self._sequences[request.id] = sequence = Sequence(request)
        return [sequence.block_hash(index) for index in range((sequence.prompt_length - 1) // BLOCK_TOKENS)]

    def match_prefix(self, import_id: int) -> int | None:
        """Hold the next blocks that are cached already. Returns how many are held in all, or None if it has ended."""
        if (sequence := self._sequences.get(import_id)) is None:
            return None
        self._block_manager.match_prefix(sequence)
        return sequence.computed // BLOCK_TOKENS

    def extend(self, import_id: int, count: int, write: Callable[[list[int]], None]) -> bool:
        """Allocate the next `count` blocks, have `write` fill them, and cache them. False if there is no room."""
        if (sequence := self._sequences.get(import_id)) is None:
            return False
        while count > self._block_manager.num_unprotected and self._preempt_queued():
            pass
        if count > self._block_manager.num_free:
            return False
        self._block_manager.allocate(sequence, count * BLOCK_TOKENS)
        write(sequence.block_table[-count:])
        self._block_manager.mark_computed(sequence, count * BLOCK_TOKENS)
        return True

    def end(self, import_id: int) -> None:
        """Its blocks stay in the prefix cache, as those of a sync request do."""
        if sequence := self._sequences.pop(import_id, None):
            self._block_manager.free(sequence)

    @property
    def blocks_held(self) -> int:
        return blocks_by_account(self._sequences.values()).total()

    def end_one(self) -> None:
        """The largest import of the account whose imports hold the most."""
        held = blocks_by_account(sequences := self._sequences.values())
        self.end(max(sequences, key=lambda each: (held[each.account], len(each.block_table))).id)

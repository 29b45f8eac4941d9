"""How the accounts of one tier share prefill time, slots and KV blocks. With one account, none of this applies."""

from collections import Counter
from collections.abc import Iterable

from slackwater.engine.scheduling.sequence import Sequence


class FairShare:
    def __init__(self) -> None:
        self._sequences: Counter[bytes] = Counter()
        self._served: dict[bytes, int] = {}  # tokens computed for each account that has sequences here

    @property
    def contended(self) -> bool:
        return len(self._served) > 1

    def add(self, sequence: Sequence) -> None:
        """An account that arrives goes first, but has no credit for the time that it was away."""
        self._sequences[sequence.account] += 1
        self._served.setdefault(sequence.account, min(self._served.values(), default=0) - 1)

    def remove(self, sequence: Sequence) -> None:
        self._sequences[sequence.account] -= 1
        if not self._sequences[sequence.account]:
            del self._sequences[sequence.account], self._served[sequence.account]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._served[sequence.account] += tokens

    def served(self, sequence: Sequence) -> int:
        """The prefill of the account with the lowest figure goes first."""
        return self._served[sequence.account]

    def has_slot(self, sequence: Sequence, running: list[Sequence], slots: int) -> bool:
        """An account below its share of the slots gets one even when all are taken, up to twice their number."""
        if len(running) < slots:
            return True
        own = sum(other.account == sequence.account for other in running)
        return own * len(self._served) < slots and len(running) < 2 * slots


def blocks_by_account(sequences: Iterable[Sequence]) -> Counter[bytes]:
    held: Counter[bytes] = Counter()
    for sequence in sequences:
        held[sequence.account] += len(sequence.block_table)
    return held


def holds_more(sequence: Sequence, other: Sequence, held: Counter[bytes], wanted: int = 0) -> bool:
    """Whether the account of `sequence`, without it, would still hold as much as that of `other` with `wanted` more."""
    return held[sequence.account] - len(sequence.block_table) >= held[other.account] + wanted

"""How the accounts of one tier share steps, slots and KV blocks. With one account, none of this applies."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import zip_longest

from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.sequence import Sequence

# Multiples of the time that a step would take with only the sequences of the account that has the fewest.
_TOO_SLOW, _ACCEPTABLE = 2.0, 1.3
_LEAST_RATE = 0.5  # of the tokens a second that one step for all decodes would give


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

    def decodes_for_step(self, decodes: list[Sequence], cost_model: CostModel) -> list[Sequence]:
        """All of them, unless that would make one account's streams much slower for the sake of another's many.

        Those then take turns in shorter steps, but only where short steps lose little, as on a CPU.
        """
        if not self.contended or not decodes:
            return decodes
        context = sum(each.computed for each in decodes) // len(decodes)

        def step_s(count: int) -> float:
            return cost_model.predict_s(BatchShape(count, count, count * context, count * context))

        fewest, everyone = min(self._sequences.values()), len(decodes)
        if step_s(everyone) <= _TOO_SLOW * step_s(fewest):
            return decodes
        count = bisect_right(range(1, everyone + 1), _ACCEPTABLE * step_s(fewest), key=step_s)
        if count < fewest * len(self._sequences) or count / step_s(count) < _LEAST_RATE * everyone / step_s(everyone):
            return decodes
        by_account = defaultdict(list)
        for sequence in sorted(decodes, key=lambda each: each.last_step):
            by_account[sequence.account].append(sequence)
        return [each for turn in zip_longest(*by_account.values()) for each in turn if each][:count]


def blocks_by_account(sequences: Iterable[Sequence]) -> Counter[bytes]:
    held: Counter[bytes] = Counter()
    for sequence in sequences:
        held[sequence.account] += len(sequence.block_table)
    return held


def holds_more(sequence: Sequence, other: Sequence, held: Counter[bytes], wanted: int = 0) -> bool:
    """Whether the account of `sequence`, without it, would still hold as much as that of `other` with `wanted` more."""
    return held[sequence.account] - len(sequence.block_table) >= held[other.account] + wanted

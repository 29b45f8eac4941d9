"""Which sequences lose their KV blocks when another needs room."""

from slackwater.engine.scheduling.fair_share import blocks_by_account, holds_more
from slackwater.engine.scheduling.sequence import Sequence


def outranked(
    sequence: Sequence, needed: int, ranked: list[Sequence], running: set[Sequence], *, contended: bool
) -> list[Sequence]:
    """Those of `ranked` that `sequence` outranks, the lowest priority last. `contended`: its tier has several accounts.

    Within a tier, the older outranks the younger, unless one's account holds more blocks than the other's. A sync
    sequence that has not started does not stop a live stream for being older.
    """
    below = ranked[ranked.index(sequence) + 1 :]
    if sequence.sync and sequence not in running:
        below = [other for other in below if not other.sync]
    if contended:
        peers = [other for other in ranked if other.tier is sequence.tier and other in running]
        held, others = blocks_by_account(peers), [each for each in peers if each.account != sequence.account]
        richer = [other for other in others if holds_more(other, sequence, held, needed)]
        skipped = {*richer, *(other for other in others if holds_more(sequence, other, held))}
        below = [other for other in below if other not in skipped] + richer
        below.sort(key=lambda other: other.tier is not sequence.tier)
    return below

"""The order of one account's ready items: round-robin between its batches.

It reads rows that each hold a range of ready positions, and only as many items as a claim may take, so the depth of the
queue costs nothing. A *turn* is a model's count of claimed items. A range records the turn at which it was last served,
and the lowest goes first. A range with a negative turn is urgent: it is served until it is empty.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.store.bulk import InKeys, pack_keys
from slackwater.store.queue.versions import suffixes
from slackwater.store.tables import items, ranges

_NEXT_RANGES = (
    sa.select(ranges.c.turn, ranges.c.id, ranges.c.batch, ranges.c.start, ranges.c.stop, ranges.c.one_sequence_each)
    .where(ranges.c.model == sa.bindparam("model"), ranges.c.account == sa.bindparam("account"))
    .order_by(ranges.c.turn, ranges.c.id)
    .limit(sa.bindparam("limit"))
)
_SIZES = sa.select(items.c.batch, items.c.position, items.c.sequences, items.c.estimate).where(
    InKeys(items.c.batch, items.c.position)
)


@dataclass(slots=True, eq=False)
class Range:
    turn: int
    id: int
    batch: int
    start: int
    stop: int
    one_sequence_each: bool | None


class ReadyItem(NamedTuple):
    range: Range
    position: int
    sequences: int
    estimate: int


def ready_items(
    connection: sa.Connection, model: str, account: str, page: int, *, estimates: bool
) -> Iterator[ReadyItem]:
    """The items that this release can run, in claim order. It reads `page` of them at first, and more as needed.

    Without `estimates`, an item's estimate may be given as 0, which often saves reading the items at all.
    """
    positions = _round_robin(_ranges(connection, model, account, page))
    while planned := list(islice(positions, page)):
        keys = [(each.batch, position) for each, position in planned if estimates or not each.one_sequence_each]
        rows = connection.execute(_SIZES, pack_keys(keys)).all() if keys else []
        sizes = {(batch, position): (sequences, estimate) for batch, position, sequences, estimate in rows}
        for each, position in planned:
            yield ReadyItem(each, position, *sizes.get((each.batch, position), (1, 0)))
        page *= 2


def _ranges(connection: sa.Connection, model: str, account: str, page: int) -> Iterator[Range]:
    # A submit, a release or a cancel can shift the rows between two reads, so each read starts from the front.
    seen: set[int] = set()
    while True:
        rows: list[sa.Row[*tuple[Any, ...]]] = []
        for suffix in suffixes():
            rows += connection.execute(_NEXT_RANGES, {"model": model, "account": account + suffix, "limit": page}).all()
        for row in sorted(map(tuple, rows))[:page]:
            if (each := Range(*row)).id not in seen:
                seen.add(each.id)
                yield each
        if len(rows) < page:
            return
        page *= 3


def _round_robin(first_round: Iterator[Range]) -> Iterator[tuple[Range, int]]:
    unfinished: deque[tuple[Range, int]] = deque()
    for each in first_round:
        stop = each.stop if each.turn < 0 else each.start + 1
        for position in range(each.start, stop):
            yield each, position
        if stop < each.stop:
            unfinished.append((each, stop))
    while unfinished:
        each, position = unfinished.popleft()
        yield each, position
        if position + 1 < each.stop:
            unfinished.append((each, position + 1))

"""The order of one account's ready items: by their batches' order keys, and round-robin between equal ones.

It reads rows that each hold a range of ready positions, and only as many items as a claim may take, so the depth of the
queue costs nothing. A *turn* is a model's count of claimed items. A range records the turn at which it was last served,
and the lowest goes first. A range with a negative turn is served until it is empty. See store/queue/order.py.
"""

from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.store.bulk import InKeys, pack_keys
from slackwater.store.queue.filing import suffixes
from slackwater.store.tables import batches, items, ranges

CLAIM_ORDER = (ranges.c.order_key, ranges.c.turn, ranges.c.id)

_NEXT_RANGES = (
    sa.select(*CLAIM_ORDER, ranges.c.batch, ranges.c.start, ranges.c.stop, ranges.c.one_sequence_each)
    .where(ranges.c.model == sa.bindparam("model"), ranges.c.account == sa.bindparam("account"))
    .order_by(*CLAIM_ORDER)
    .limit(sa.bindparam("limit"))
)
# As scalar subqueries, so that the query planner still walks the ranges in their index's order.
_KEY_ID, _MAX_SEQUENCE_TOKENS = (
    sa.select(column).where(batches.c.id == ranges.c.batch).scalar_subquery()
    for column in (batches.c.key_id, batches.c.max_sequence_tokens)
)
_NEXT_RANGES_UNDER_BUDGET = _NEXT_RANGES.add_columns(_KEY_ID, _MAX_SEQUENCE_TOKENS).where(
    _KEY_ID.not_in(sa.bindparam("blocked_keys", expanding=True, type_=sa.Text))
)
_SIZES = sa.select(items.c.batch, items.c.position, items.c.sequences, items.c.estimate).where(
    InKeys(items.c.batch, items.c.position)
)


@dataclass(slots=True, eq=False)
class Range:
    order_key: int
    turn: int
    id: int
    batch: int
    start: int
    stop: int
    one_sequence_each: bool | None
    key_id: str = ""
    """This and the next field are the batch's. They are read only for an account that has a budget."""
    max_sequence_tokens: int | None = None


class ReadyItem(NamedTuple):
    range: Range
    position: int
    sequences: int
    estimate: int


def ready_items(
    connection: sa.Connection, model: str, account: str, page: int, blocked_keys: Set[str] | None, *, estimates: bool
) -> Iterator[ReadyItem]:
    """The items that this release can run, in claim order. It reads `page` of them at first, and more as needed.

    The batches of `blocked_keys` are passed over, and that set may grow meanwhile. It is None if there is no budget.
    Without `estimates`, an item's estimate may be given as 0, which often saves reading the items at all.
    """
    blocked = frozenset() if blocked_keys is None else blocked_keys
    positions = _positions(_ranges(connection, model, account, page, blocked_keys), blocked)
    while planned := list(islice(positions, page)):
        keys = [(each.batch, position) for each, position in planned if estimates or not each.one_sequence_each]
        rows = connection.execute(_SIZES, pack_keys(keys)).all() if keys else []
        sizes = {(batch, position): (sequences, estimate) for batch, position, sequences, estimate in rows}
        for each, position in planned:
            if each.key_id not in blocked:
                yield ReadyItem(each, position, *sizes.get((each.batch, position), (1, 0)))
        page *= 2


def _ranges(
    connection: sa.Connection, model: str, account: str, page: int, blocked_keys: Set[str] | None
) -> Iterator[Range]:
    # A submit, a release or a cancel can shift the rows between two reads, so each read starts from the front.
    seen: set[int] = set()
    query = _NEXT_RANGES if blocked_keys is None else _NEXT_RANGES_UNDER_BUDGET
    while True:
        rows: list[sa.Row[*tuple[Any, ...]]] = []
        values = {"model": model, "limit": page, "blocked_keys": list(blocked_keys or ())}
        for suffix in suffixes():
            rows += connection.execute(query, values | {"account": account + suffix}).all()
        for row in sorted(map(tuple, rows))[:page]:
            if (each := Range(*row)).id not in seen:
                seen.add(each.id)
                yield each
        if len(rows) < page:
            return
        page *= 3


def _positions(in_order: Iterator[Range], blocked_keys: Set[str]) -> Iterator[tuple[Range, int]]:
    """Ranges with one order key take turns until they are empty. Then come those with the next."""
    unfinished: deque[tuple[Range, int]] = deque()

    def later_rounds() -> Iterator[tuple[Range, int]]:
        while unfinished:
            each, position = unfinished.popleft()
            yield each, position
            if position + 1 < each.stop and each.key_id not in blocked_keys:
                unfinished.append((each, position + 1))

    for each in in_order:
        if unfinished and unfinished[0][0].order_key != each.order_key:
            yield from later_rounds()
        stop = each.stop if each.turn < 0 else each.start + 1
        for position in range(each.start, stop):
            if each.key_id in blocked_keys:
                break
            yield each, position
        if stop < each.stop:
            unfinished.append((each, stop))
    yield from later_rounds()

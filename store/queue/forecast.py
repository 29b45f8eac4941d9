"""When a model's open batches will end, and which of them must go ahead to meet their deadlines.

Both assume that nothing more is submitted. Amounts are in the units of store/queue/work.py.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.results import Usage
from slackwater.store.codec import decode_controls
from slackwater.store.database import Now
from slackwater.store.queue import capacity
from slackwater.store.queue.order import ALWAYS_NEAR_S, order_key
from slackwater.store.queue.work import Counters, work_of
from slackwater.store.tables import IS_OPEN, PENDING, accounts, batches, models

MAX_BATCHES = 2000
"""With more open batches than this, a model's batches get no estimate."""
SAFETY = 1.5
"""A batch goes ahead once its account could not do this many times its work in time."""
RESERVE = 0.1
"""The end of a batch's window that is not planned with, as a share of the window."""
HOPELESS = 1.5
"""A batch that alone needs this many times what its account can do stays back: ahead, it would only delay others."""
_DAILY_RATES_FRESH_S = 60.0

OPEN_BATCHES = sa.select(
    *(batches.c[name] for name in ("id", "account", "order_key", "created_at", "deadline", "not_before", "held_at")),
    *(batches.c[name] for name in ("succeeded", "prompt_tokens", "cached_tokens", "completion_tokens")),
    batches.c.item_estimate,
    PENDING.label("pending"),
).where(IS_OPEN, batches.c.total > 0)
_OF_MODEL = batches.c.model == sa.bindparam("model")
_WAITING = (
    sa.select(
        batches.c.account,
        sa.func.count().label("batches"),
        sa.func.count(batches.c.held_at).label("held"),
        sa.func.min(batches.c.started_at).label("started_at"),
    )
    .where(IS_OPEN, _OF_MODEL)
    .group_by(batches.c.account)
    .subquery()
)
_ACCOUNTS = sa.select(_WAITING, accounts.c.weight).where(accounts.c.id == _WAITING.c.account)
_MODEL = sa.select(models.c.controls, Now()).where(models.c.name == sa.bindparam("model"))


class OpenBatch(NamedTuple):
    id: int
    account: str
    order_key: int
    pending: int
    item_work: float
    deadline: float | None

    def gone_ahead(self) -> "OpenBatch":
        """The batch as it will be once it is near its deadline, if it has one."""
        return self if self.deadline is None else self._replace(order_key=order_key(0, self.deadline))


@dataclass(frozen=True, slots=True)
class Forecast:
    """One model's queue, as it stood at `now`."""

    now: float
    capacity: capacity.Capacity
    counters: Counters
    weights: dict[str, float]
    """Of every account that has an open batch."""
    competing: frozenset[str]
    """The accounts that have a batch that is not held."""
    open_batches: int

    def open_batch(self, row: sa.Row[*tuple[Any, ...]]) -> OpenBatch:
        """`row` is from `OPEN_BATCHES`. A batch's items are taken to be like those of them that have finished."""
        done = work_of(Usage(row.prompt_tokens, row.cached_tokens, row.completion_tokens), 1)
        item_work = done / row.succeeded if done else self.counters.expected(row.account, row.item_estimate)
        return OpenBatch(row.id, row.account, row.order_key, row.pending, item_work, row.deadline)

    def ends_at(self, row: sa.Row[*tuple[Any, ...]], others: Sequence[OpenBatch]) -> float:
        """When a batch will end, beside the model's batches that are not held. The capacity must be known."""
        batch = self.open_batch(row)
        in_place = self._end_in_order(batch, others, row.not_before)
        if row.deadline is None or in_place <= row.deadline:
            return in_place
        # It will go ahead when it has to, as will the batches with earlier deadlines.
        ahead = self._end_in_order(batch.gone_ahead(), map(OpenBatch.gone_ahead, others), row.not_before)
        return max(ahead, _aim(row)) if ahead <= row.deadline else in_place

    def _end_in_order(self, batch: OpenBatch, others: Iterable[OpenBatch], not_before: float | None) -> float:
        before: dict[str, float] = defaultdict(float, {batch.account: batch.pending * batch.item_work})
        for other in others:
            if other.id == batch.id:
                continue
            if other.account != batch.account or other.order_key < batch.order_key:
                before[other.account] += other.pending * other.item_work
            elif other.order_key == batch.order_key:
                before[other.account] += min(other.pending, batch.pending) * other.item_work
        per_weight = before[batch.account] / self.weights.get(batch.account, 1.0)
        work = sum(min(amount, per_weight * self.weights.get(account, 1.0)) for account, amount in before.items())
        return self.capacity.time_of(self.capacity.work_until(not_before or self.now) + work)

    def near_deadline(self, account: str, by_deadline: Iterable[sa.Row[*tuple[Any, ...]]]) -> Iterator[int]:
        """Which of an account's batches must go ahead. If one must, so must those with earlier deadlines."""
        # An account whose batches are held may stay so, or be released at any moment.
        best_share, least_share = self._share(account, self.competing), self._share(account, self.weights)
        earlier: list[int] = []
        needed = 0.0
        for row in by_deadline:
            left_s = row.deadline - self.now
            if self.capacity.is_known:
                work = row.pending * self.open_batch(row).item_work
                possible = best_share * self.capacity.work_until(row.deadline)
                if row.succeeded and work > HOPELESS * possible and left_s > ALWAYS_NEAR_S:
                    continue
                needed += work
                is_near = SAFETY * needed >= least_share * self.capacity.work_until(_aim(row))
            else:
                is_near = left_s <= self.now - row.created_at
            earlier.append(row.id)
            if is_near or left_s <= ALWAYS_NEAR_S:
                yield from earlier
                earlier.clear()

    def _share(self, account: str, beside: Iterable[str]) -> float:
        return self.weights.get(account, 1.0) / sum(self.weights.get(each, 1.0) for each in {account, *beside})


def _aim(row: sa.Row[*tuple[Any, ...]]) -> float:
    """When a batch that has a deadline is planned to have ended."""
    return float(row.deadline - RESERVE * (row.deadline - row.created_at))


class Forecaster:
    """It keeps each model's rates of the last day for a minute, because they take thousands of rows to work out."""

    def __init__(self) -> None:
        self._daily: dict[str, tuple[float, dict[int, float]]] = {}

    def forecast(self, connection: sa.Connection, model: str) -> Forecast | None:
        """None for a model that is not in the catalogue."""
        if (found := connection.execute(_MODEL, {"model": model}).first()) is None:
            return None
        controls, now = decode_controls(found[0]), found[1]
        read_at, daily = self._daily.get(model, (0.0, {}))
        if not daily or now - read_at > _DAILY_RATES_FRESH_S:
            self._daily[model] = now, (daily := capacity.rates_by_period(connection, model, now))
        waiting = connection.execute(_ACCOUNTS, {"model": model}).all()
        running_since = min((row.started_at for row in waiting if row.started_at), default=None)
        recent = capacity.recent_rate(connection, model, now, running_since)
        return Forecast(
            now=now,
            capacity=capacity.Capacity(now, recent, daily, controls.open_hours),
            counters=Counters(connection, model),
            weights={row.account: row.weight for row in waiting},
            competing=frozenset(row.account for row in waiting if row.held < row.batches),
            open_batches=sum(row.batches for row in waiting),
        )

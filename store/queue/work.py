"""How much of a model's time each account has had: the virtual token counter that `fairness` orders accounts by.

*Work* is counted in prompt tokens. An account's counter holds the work of its ended leases, divided by the account's
weight, and only grows. What its leased items are expected to add is summed from those items when a claim needs it, so
no crash can leave it wrong.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache, partial

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from slackwater.core.errors import Failure
from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import EncodeRequest, Request
from slackwater.core.results import Usage
from slackwater.store.database import Now, upsert
from slackwater.store.tables import IS_LEASED, account_work, accounts, batches, items

OUTPUT_WEIGHT, CACHED_WEIGHT = 2.0, 0.1
"""The work of a generated token, and of a prompt token that was read from the prefix cache."""
MAX_HELD_S = 300.0
"""A lease counts as held for at most this long, so that a laptop's night of sleep is charged to nobody."""
_CHARACTERS_PER_TOKEN, _IMAGE_TOKENS, _USUAL_OUTPUT_TOKENS, _MAX_OUTPUT_TOKENS = 4, 512, 256, 2048
_MAX_ESTIMATE = (1 << 31) - 1
_DECAY = 0.9
_RECENT = ("recent_work", "recent_estimate", "recent_held_s")

HELD_S = Now() - items.c.claimed_at
_BY_BATCH = (
    sa.select(
        items.c.batch,
        sa.func.sum(items.c.estimate).label("estimate"),
        sa.func.sum(items.c.sequences * sa.case((HELD_S < MAX_HELD_S, HELD_S), else_=MAX_HELD_S)).label("held_s"),
    )
    .where(IS_LEASED)
    # `+ 0` keeps the query planner off the primary key, by which it would read every item.
    .group_by(items.c.batch + 0, items.c.batch)
    .subquery()
)
_LEASED = sa.select(
    sa.select(batches.c.account)
    .where(batches.c.id == _BY_BATCH.c.batch, batches.c.model == sa.bindparam("model"))
    .scalar_subquery(),
    _BY_BATCH.c.estimate,
    _BY_BATCH.c.held_s,
)
_COUNTERS = sa.select(account_work.c.account, account_work.c.work, *(account_work.c[name] for name in _RECENT)).where(
    account_work.c.model == sa.bindparam("model")
)


def estimate_work(request: Request | Failure) -> int:
    """A guess from the request alone. A claim scales it by how the account's recent guesses turned out."""
    if isinstance(request, Failure):
        return 1
    prompt, output = request.characters // _CHARACTERS_PER_TOKEN, 0
    if not isinstance(request, EncodeRequest):
        prompt += len(request.token_ids or ()) + _IMAGE_TOKENS * len(request.images)
        limit = request.sampling.max_tokens
        output = request.choices * min(_USUAL_OUTPUT_TOKENS if limit is None else limit, _MAX_OUTPUT_TOKENS)
    return min(max(prompt + round(OUTPUT_WEIGHT * output), 1), _MAX_ESTIMATE)


def work_of(usage: Usage, sequences: int) -> float:
    """Usage counts a prompt once, but each further choice computes the part of it that fills no whole KV block."""
    prompt = usage.prompt_tokens + (sequences - 1) * (usage.prompt_tokens % BLOCK_TOKENS)
    return prompt - (1 - CACHED_WEIGHT) * usage.cached_tokens + OUTPUT_WEIGHT * usage.completion_tokens


class Counters:
    """One model's counters, as they stand."""

    def __init__(self, connection: sa.Connection, model: str) -> None:
        rows = connection.execute(_COUNTERS, {"model": model}).all()
        self.settled: dict[str, float] = {row.account: row.work for row in rows}
        self._scales = {row.account: row.recent_work / row.recent_estimate for row in rows if row.recent_estimate}
        held_s = sum(row.recent_held_s for row in rows)
        self._work_per_s = sum(row.recent_work for row in rows) / held_s if held_s > 0 else 0.0

    def expected(self, account: str, estimate: float) -> float:
        """An estimate, scaled by how the account's recent estimates turned out."""
        return float(estimate * self._scales.get(account, 1.0))

    def done_in(self, held_s: float) -> float:
        """The work that the model's items have recently got done in this many seconds of holding a slot."""
        return float(held_s * self._work_per_s)


def leased_work(connection: sa.Connection, model: str, counters: Counters) -> dict[str, float]:
    """The expected work of each account's leased items. It grows while they run for longer than was estimated."""
    by_estimate: dict[str, float] = defaultdict(float)
    by_time: dict[str, float] = defaultdict(float)
    for account, estimate, held_s in connection.execute(_LEASED, {"model": model}):
        if account is not None:
            by_estimate[account] += counters.expected(account, estimate)
            by_time[account] += counters.done_in(held_s)
    return {account: max(by_estimate[account], by_time[account]) for account in by_estimate}


EndedLease = tuple[int, int, float, Usage | None]
"""An item's estimate and sequences, the seconds for which it was leased, and its usage if that is known."""


@dataclass(slots=True)
class _Charge:
    amount: float = 0.0
    recent_work: float = 0.0
    recent_estimate: float = 0.0
    recent_held_s: float = 0.0


def settle(connection: sa.Connection, ended: Mapping[tuple[str, str], list[EndedLease]]) -> None:
    """Charge each model and account for its ended leases.

    A lease with no usage is not free, or items that always fail or are always given back would take every slot.
    """
    charges = {owner: _Charge() for owner in ended}
    counters = cache(partial(Counters, connection))
    for (model, account), charge in charges.items():
        for estimate, sequences, seconds, usage in ended[model, account]:
            held_s = sequences * (seconds if seconds < MAX_HELD_S else MAX_HELD_S)
            if usage and (work := work_of(usage, sequences)) > 0:
                charge.recent_work += work
                charge.recent_estimate += estimate
                charge.recent_held_s += held_s
            else:
                charge.amount += counters(model).expected(account, estimate) + counters(model).done_in(held_s)
        charge.amount += charge.recent_work
    _add(connection, charges, weighted=True)


def lift(connection: sa.Connection, model: str, amounts: Mapping[str, float]) -> None:
    """Raise the counters of accounts that come back from being idle."""
    _add(connection, {(model, account): _Charge(amount) for account, amount in amounts.items()}, weighted=False)


def _add(connection: sa.Connection, charges: Mapping[tuple[str, str], _Charge], *, weighted: bool) -> None:
    # Rows are locked in one order, or two transactions would deadlock.
    rows = [
        {"model": model, "account": account, "owner": account, **asdict(charge)}
        for (model, account), charge in sorted(charges.items())
    ]
    if rows:
        connection.execute(_add_statement(upsert(connection, account_work), weighted), rows)


@cache
def _add_statement(insert: postgresql.Insert | sqlite.Insert, weighted: bool) -> sa.Insert:
    weight = sa.select(accounts.c.weight).where(accounts.c.id == sa.bindparam("owner")).scalar_subquery()
    amount = sa.bindparam("amount", type_=sa.Double)
    decay = sa.case((insert.excluded.recent_estimate > 0, _DECAY), else_=1.0)
    sums = {name: account_work.c[name] * decay + insert.excluded[name] for name in _RECENT}
    return insert.values(work=amount / weight if weighted else amount).on_conflict_do_update(
        index_elements=list(account_work.primary_key), set_=sums | {"work": account_work.c.work + insert.excluded.work}
    )

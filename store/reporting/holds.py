"""The one answer to "why is this batch not moving?". The poll, the CLI, the metrics and the dashboard all show it."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import sqlalchemy as sa

from slackwater.core.activity import SATURATED_SYNC_SHARE, Snapshot
from slackwater.core.holds import Cause, Hold
from slackwater.core.units import utc_time
from slackwater.store.accounts.budgets import MONTHLY_BUDGET_SPENT, TOKEN_BUDGET_SPENT, next_month_at
from slackwater.store.codec import decode_controls, decode_snapshot
from slackwater.store.database import Now
from slackwater.store.on_demand import live_devices
from slackwater.store.queue.filing import suffixes
from slackwater.store.queue.order import is_near_deadline
from slackwater.store.queue.reservations import HAS_BUDGET, Reservations
from slackwater.store.reporting.loading import loading_hold
from slackwater.store.tables import (
    IS_LIVE,
    IS_OPEN,
    PENDING,
    accounts,
    api_keys,
    batches,
    items,
    models,
    ranges,
    task_loops,
    workers,
)

STILL_S = 10.0
"""A batch that has had a result, or was submitted, less than this long ago counts as moving beside other work."""
_RELEASE_S = 10.0
"""The tasks process releases a held batch well within this time."""

_Row = sa.Row[*tuple[Any, ...]]

_ACTIVE_AT = sa.func.coalesce(batches.c.progressed_at, batches.c.created_at)
_READY = sa.select(sa.func.coalesce(sa.func.sum(ranges.c.stop - ranges.c.start), sa.literal_column("0"))).where(
    ranges.c.batch == batches.c.id
)
_ALIKE = (
    *(batches.c[name] for name in ("model", "account", "key_id", "order_key", "request_version")),
    (_READY.scalar_subquery() < PENDING).label("leased"),
    (_ACTIVE_AT + sa.literal_column(str(STILL_S)) < Now()).label("still"),
    (sa.func.coalesce(batches.c.not_before, sa.literal_column("0")) > Now()).label("not_due"),
    batches.c.held_at.is_not(None).label("held"),
)
"""Batches that agree in all of these are held for the same cause."""
_OWN = (batches.c.public_id, _ACTIVE_AT.label("active_at"), batches.c.not_before, batches.c.held_at)
_QUEUED = (IS_OPEN, batches.c.total > 0)
_EACH = sa.select(*_ALIKE, *_OWN).where(batches.c.public_id.in_(sa.bindparam("ids", expanding=True)), *_QUEUED)
_ALL = sa.select(*_ALIKE, *_OWN, PENDING.label("pending")).where(*_QUEUED).subquery()
_GROUPS = sa.select(
    *(_ALL.c[each.name] for each in _ALIKE),
    *(sa.func.min(_ALL.c[each.name]).label(each.name) for each in _OWN),
    sa.func.count().label("batches"),
    sa.func.sum(_ALL.c.pending).label("pending"),
).group_by(*(_ALL.c[each.name] for each in _ALIKE))

_BUDGETS = (
    sa.select(accounts.c.name, TOKEN_BUDGET_SPENT.label("tokens"), MONTHLY_BUDGET_SPENT.label("money"))
    .add_columns(HAS_BUDGET.label("has_budget"))
    .join_from(api_keys, accounts)
    .where(api_keys.c.id == sa.bindparam("key_id"))
)
_MODEL = sa.select(models.c.controls, models.c.paused_at, models.c.worker_left_at, Now().label("now")).where(
    models.c.name == sa.bindparam("model")
)
_WORKERS = sa.select(
    workers,
    IS_LIVE.label("live"),
    sa.exists().where(items.c.worker == workers.c.id).label("has_items"),
).where(workers.c.model == sa.bindparam("model"))
_FIRST_ORDER_KEY = sa.select(sa.func.min(ranges.c.order_key)).where(
    ranges.c.model == sa.bindparam("model"), ranges.c.account == sa.bindparam("account")
)


@dataclass(frozen=True, slots=True)
class HeldWork:
    """All of a model's batches that one cause holds."""

    model: str
    hold: Hold
    """That of the batch that has been held longest."""
    batches: int
    items: int


def holds_of(connection: sa.Connection, batch_ids: Collection[str]) -> dict[str, Hold]:
    """By batch id. Batches that are moving, are still being validated or have ended are left out."""
    why = _Diagnosis(connection).why
    return {
        row.public_id: hold for row in connection.execute(_EACH, {"ids": list(batch_ids)}).all() if (hold := why(row))
    }


def holds_by_model(connection: sa.Connection) -> list[HeldWork]:
    why = _Diagnosis(connection).why
    by_cause: dict[tuple[str, Cause], list[tuple[Hold, _Row]]] = defaultdict(list)
    for group in connection.execute(_GROUPS).all():
        if hold := why(group):
            by_cause[group.model, hold.cause].append((hold, group))
    return [
        HeldWork(
            model=model,
            hold=min((hold for hold, _ in held), key=lambda hold: hold.since),
            batches=sum(group.batches for _, group in held),
            items=sum(int(group.pending) for _, group in held),
        )
        for (model, _), held in sorted(by_cause.items())
    ]


class _Diagnosis:
    """It reads each fact once, and only if a batch's answer depends on it."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._budgets = cache(lambda key_id: connection.execute(_BUDGETS, {"key_id": key_id}).one())
        self._model = cache(lambda model: connection.execute(_MODEL, {"model": model}).first())
        self._workers = cache(lambda model: connection.execute(_WORKERS, {"model": model}).all())
        self._devices = cache(lambda: live_devices(connection))
        self._reservations = cache(partial(Reservations, connection))
        self._first_order_key = cache(self._read_first_order_key)

    def why(self, batch: _Row) -> Hold | None:
        """The first cause that holds a batch. It has been held no longer than since its last result, or its submit."""
        hold = next(self._causes(batch), None)
        return hold and replace(hold, since=max(hold.since, batch.active_at))

    def _causes(self, batch: _Row) -> Iterator[Hold]:
        if batch.not_due:
            remedy = "To run it sooner, cancel it and submit it again."
            yield Hold("not_due", f"It may not start before {utc_time(batch.not_before)}.", remedy, 0, batch.not_before)
        yield from self._budget_holds(batch)
        if (model := self._model(batch.model)) is not None:
            yield from _control_holds(batch.model, model)
            if batch.held and batch.not_before and model.now > batch.not_before + _RELEASE_S and self._no_tasks():
                message = "It is due, but no tasks process is running to release it."
                yield Hold("not_due", message, "An operator can start `slackwater tasks`.", batch.not_before)
        yield from self._worker_holds(batch, model.worker_left_at if model else None)

    def _budget_holds(self, batch: _Row) -> Iterator[Hold]:
        spent, since = self._budgets(batch.key_id), max(batch.held_at or 0, batch.not_before or 0)
        if spent.tokens:
            remedy = f"An operator can raise it: slackwater keys set {batch.key_id} --token-budget TOKENS"
            yield Hold("over_budget", "Its key has spent its token budget.", remedy, since)
        if spent.money:
            command = f"slackwater accounts set {shlex.quote(spent.name)} --monthly-budget DOLLARS"
            remedy = f"It goes on next month, or an operator can raise the budget: {command}"
            message = "Its account has spent its monthly budget."
            yield Hold("over_budget", message, remedy, since, next_month_at())

    def _worker_holds(self, batch: _Row, worker_left_at: float | None) -> Iterator[Hold]:
        name, known = shlex.quote(batch.model), self._workers(batch.model)
        if not (serving := [each for each in known if each.live and not each.draining]):
            since = max([worker_left_at or 0, *(each.expires_at - each.lease_s for each in known if not each.live)])
            remedy = f"An operator can start one: slackwater worker --model {name}"
            no_worker = Hold("no_worker", f"No worker serves {batch.model}.", remedy, since)
            yield loading_hold(batch.model, self._devices()) or no_worker
            return
        if not (able := [each for each in serving if each.request_version >= batch.request_version]):
            message = f"It uses a request field that the workers of {batch.model} are too old for."
            yield Hold("no_worker", message, "An operator can upgrade them.", 0)
            return
        reports = [(each, decode_snapshot(each.snapshot) or Snapshot("the device")) for each in able]
        if not (healthy := [(each, report) for each, report in reports if not (report.stuck or report.unreachable)]):
            fault = "has stalled" if reports[0][1].stuck else "cannot reach its attached server"
            remedy = "An operator can find the cause in the worker's log, or with `slackwater doctor`."
            yield Hold("no_worker", f"The worker of {batch.model} {fault}.", remedy, 0)
            return
        if not (open_ := [(each, report) for each, report in healthy if not each.gate_closed]):
            message = f"The gate is closed, because another program is using {healthy[0][1].device_label}."
            remedy = (
                f"Stop that program, or an operator can share the device: slackwater controls {name} --gate-close 1"
            )
            yield Hold("gate_closed", message, remedy, max(each.gate_closed_at or 0 for each, _ in healthy))
            return
        if batch.still and all(report.sync_share > SATURATED_SYNC_SHARE for _, report in open_):
            remedy = f"An operator can add a worker, or give the queue more: slackwater controls {name} --min-share 0.2"
            yield Hold("live_traffic", f"Live traffic is taking all of {open_[0][1].device_label}.", remedy, 0)
        if batch.still and not batch.leased and self._budgets(batch.key_id).has_budget:
            left = self._reservations(batch.account, batch.model)
            if left.account_blocked or batch.key_id in left.blocked_keys:
                remedy = "It goes on as they finish, or an operator can raise the budget."
                yield Hold("over_budget", "Items that have started reserve the rest of its budget.", remedy, 0)
        if not batch.leased and any(each.has_items for each, _ in open_):
            yield from self._order_holds(batch)

    def _order_holds(self, batch: _Row) -> Iterator[Hold]:
        first = self._first_order_key(batch.model, batch.account)
        if first is not None and first < batch.order_key and is_near_deadline(first):
            remedy = "Cancel that batch, or submit this one again with a shorter `completion_window`."
            yield Hold("behind", "It is behind a batch of the same account that is near its deadline.", remedy, 0)
        elif first is not None and first < batch.order_key:
            remedy = f"Raise its priority: slackwater batches priority {batch.public_id} {1 - first}"
            yield Hold("behind", f"It is behind a batch of the same account with priority {-first}.", remedy, 0)
        elif batch.still:
            remedy = "A higher priority puts it ahead of its account's batches, and an operator can add a worker."
            yield Hold("behind", "Other queued work is using every slot, and it waits for its turn.", remedy, 0)

    def _read_first_order_key(self, model: str, account: str) -> int | None:
        owners = ({"model": model, "account": account + suffix} for suffix in suffixes())
        keys = [self._connection.scalar(_FIRST_ORDER_KEY, owner) for owner in owners]
        return min((key for key in keys if key is not None), default=None)

    def _no_tasks(self) -> bool:
        return not self._connection.scalar(sa.select(sa.exists().where(task_loops.c.expires_at > Now())))


def _control_holds(name: str, model: _Row) -> Iterator[Hold]:
    controls = decode_controls(model.controls)
    if controls.paused:
        remedy = f"An operator can resume it: slackwater resume {shlex.quote(name)}"
        yield Hold("paused", f"An operator has paused queued work on {name}.", remedy, model.paused_at or 0)
    if (hours := controls.open_hours) and not hours.contains(model.now):
        closed, opens = hours.closed_between(model.now)
        message = f"{name} runs queued work only in these hours: {controls.hours} ({controls.time_zone})."
        remedy = f"Wait for them, or an operator can lift them: slackwater controls {shlex.quote(name)} --no-hours"
        yield Hold("outside_hours", message, remedy, closed or 0, opens)

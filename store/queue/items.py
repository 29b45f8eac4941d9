"""Every move of an item between ready, leased and finished.

Each transition locks its batches' rows in id order before it touches their items, ranges or results. So two
transitions cannot deadlock, and what one reads about a batch's items stays true until it commits.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import Tier
from slackwater.core.results import Generation, Usage
from slackwater.store.accounts.usage import add_usage
from slackwater.store.codec import decode_failure, decode_request, encode_outcome
from slackwater.store.database import Database, InIntegers, Now, insert_columns
from slackwater.store.queue import fairness
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.tables import IS_LEASED, IS_LIVE, batches, items, models, ranges, results, workers
from slackwater.store.types import BatchStatus, ClaimedItem, Key, Lease, Outcome, UsageRecord, Worker
from slackwater.store.webhooks.outbox import announce_end

ALONE_AFTER_CRASHES = 2
FAILED_AFTER_CRASHES = 3
_MAX_CLAIM_ROUNDS = 100

_POISON = Failure(Kind.ENGINE_DIED, "The engine died each time it ran this request, even alone, so it was given up.")

_CAN_CLAIM = sa.select(
    sa.exists().where(ranges.c.model == sa.bindparam("model"))
    & sa.exists().where(workers.c.id == sa.bindparam("worker"), IS_LIVE)
)
_DEAD_LEASES = sa.select(items.c.batch, items.c.position, items.c.token).where(
    IS_LEASED,
    items.c.worker.not_in(sa.select(workers.c.id).where(IS_LIVE)),
)
_LOCK_BATCHES = (
    sa.select(batches)
    .where(batches.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(batches.c.id)
    .with_for_update(key_share=True)
)
_IN_SPAN = (items.c.batch == sa.bindparam("of_batch")) & items.c.position.between(
    sa.bindparam("first"), sa.bindparam("last")
)
# As text, because in SQLite's RETURNING SQLAlchemy leaves out table names, and would compare each column with itself.
_PAYLOAD = "(SELECT body FROM payloads WHERE payloads.batch = items.batch AND payloads.number = items.number)"
_ITEM = (items.c.position, items.c.number, items.c.crashes)
_LEASE = (
    items.update()
    .where(_IN_SPAN)
    .values(worker=sa.bindparam("holder"), token=items.c.token + 1, claimed_at=Now())
    .returning(*_ITEM, items.c.token, sa.literal_column(_PAYLOAD, sa.LargeBinary))
)
_RELEASE = (
    items.update()
    .where(_IN_SPAN, InIntegers(items.c.position, sa.bindparam("positions", type_=sa.Text)))
    .values(worker=None, crashes=items.c.crashes + sa.bindparam("crashed"))
    .returning(*_ITEM)
)
# The fencing check. COALESCE stands for IS NOT NULL, which would draw the query planner away from the primary key.
_END_LEASES = _RELEASE.where(items.c.token == sa.bindparam("of_token"), sa.func.coalesce(items.c.worker, "") != "")


class _Item(NamedTuple):
    lease: Lease
    number: int
    crashes: int


class Queue:
    """A call that names a lease that is no longer current leaves that item alone, so any call can be repeated."""

    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def claim(self, worker: Worker, limit: int) -> list[ClaimedItem]:
        """Lease up to `limit` items of the worker's model. With nothing to claim, it writes nothing."""
        for _ in range(_MAX_CLAIM_ROUNDS):
            if (claimed := self._claim(worker, limit)) is not None:
                return claimed
        return []

    def _claim(self, worker: Worker, limit: int) -> list[ClaimedItem] | None:
        """None if every item that it leased was invalid and has been failed, so the caller should claim again."""
        with self._database.read() as connection:
            if limit < 1 or not connection.scalar(_CAN_CLAIM, {"model": worker.model, "worker": worker.id}):
                return []
        with self._database.write() as connection:
            leased = _lease(connection, worker, limit)
        claimed: list[ClaimedItem] = []
        unreadable: dict[Lease, Outcome] = {}
        for item, batch, body in leased:
            request = decode_request(body)
            if isinstance(request, Failure):
                unreadable[item.lease] = request
            else:
                alone = item.crashes >= ALONE_AFTER_CRASHES
                claimed.append(ClaimedItem(item.lease, batch.public_id, batch.account, request, alone))
        self.complete(unreadable)
        return claimed if claimed or not unreadable else None

    def complete(self, outcomes: Mapping[Lease, Outcome]) -> set[Lease]:
        """Store results, with their counts, usage and any batch's end and event. Returns the leases accepted."""
        if not outcomes:
            return set()
        encoded = {lease: encode_outcome(outcome) for lease, outcome in outcomes.items()}
        accepted: set[Lease] = set()
        with self._database.write() as connection:
            used = []
            for batch, ended in _end_leases(connection, outcomes):
                used.append(_finish(connection, batch, {item.number: encoded[item.lease] for item in ended}))
                accepted.update(item.lease for item in ended)
            add_usage(connection, (record for record in used if record.requests))
        return accepted

    def give_back(self, leases: Collection[Lease]) -> None:
        """Return items to the front of their account's queue, with no attempt spent."""
        self._release(leases, crashed=False)

    def report_crash(self, leases: Collection[Lease]) -> None:
        """The engine died while these items ran. Each is retried, then retried alone, then failed."""
        self._release(leases, crashed=True)

    def release_dead_leases(self) -> int:
        """Give back the items of workers that expired, left or were replaced. It writes only if there are any."""
        with self._database.read() as connection:
            leases = [Lease(*row) for row in connection.execute(_DEAD_LEASES)]
        self.give_back(leases)
        return len(leases)

    def _release(self, leases: Collection[Lease], *, crashed: bool) -> None:
        if not leases:
            return
        waiting: set[str] = set()
        with self._database.write() as connection:
            for batch, ended in _end_leases(connection, leases, crashed=crashed):
                if poison := [item.number for item in ended if item.crashes >= FAILED_AFTER_CRASHES]:
                    _finish(connection, batch, dict.fromkeys(poison, encode_outcome(_POISON)))
                if ready := [item.lease.position for item in ended if item.crashes < FAILED_AFTER_CRASHES]:
                    columns = {"model": batch.model, "account": batch.account, "batch": batch.id, "turn": 0}
                    connection.execute(ranges.insert(), [columns | run for run in _to_ranges(ready)])
                    waiting.add(batch.model)
        for model in waiting:
            self._doorbell.ring(model)


def _lease(connection: sa.Connection, worker: Worker, limit: int) -> list[tuple[_Item, sa.Row[Any], bytes]]:
    # This locks the model's row, so its claims run one at a time, and only a cancel can change what is allocated.
    tick = models.update().where(models.c.name == worker.model).values(turn=models.c.turn + limit)
    turn = connection.execute(tick.returning(models.c.turn)).scalar_one() - limit
    allocations = fairness.allocate(connection, worker.model, limit, turn)
    locked = _lock(connection, {allocation.batch for allocation in allocations})
    still_open = {batch.id: batch for batch in locked if batch.ended_at is None}
    allocations = [allocation for allocation in allocations if allocation.batch in still_open]
    fairness.advance(connection, worker.model, allocations)
    if fresh := [batch.id for batch in locked if batch.state == BatchStatus.QUEUED]:
        connection.execute(
            batches.update().where(batches.c.id.in_(fresh)).values(state=BatchStatus.RUNNING.value, started_at=Now())
        )
    leased = []
    for allocation in allocations:
        span = {
            "of_batch": allocation.batch,
            "first": allocation.start,
            "last": allocation.next_start - 1,
            "holder": worker.id,
        }
        for position, number, crashes, token, body in sorted(map(tuple, connection.execute(_LEASE, span))):
            leased.append(
                (_Item(Lease(allocation.batch, position, token), number, crashes), still_open[allocation.batch], body)
            )
    return leased


def _lock(connection: sa.Connection, batch_ids: Iterable[int]) -> list[sa.Row[Any]]:
    return list(connection.execute(_LOCK_BATCHES, {"ids": list(batch_ids)}))


def _end_leases(
    connection: sa.Connection, leases: Collection[Lease], *, crashed: bool = False
) -> list[tuple[sa.Row[Any], list[_Item]]]:
    """End the leases whose fencing tokens are current. Returns their items, grouped under their locked batches."""
    named: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for lease in leases:
        named[lease.batch][lease.token].append(lease.position)
    ended = []
    for batch in _lock(connection, named):
        current = []
        for token, positions in named[batch.id].items():
            which = {"of_batch": batch.id, "of_token": token, "positions": ",".join(map(str, positions))}
            span = {"first": min(positions), "last": max(positions)}
            rows = connection.execute(_END_LEASES, {**which, **span, "crashed": int(crashed)}).all()
            current += [_Item(Lease(batch.id, at, token), number, crashes) for at, number, crashes in rows]
        if current:
            ended.append((batch, current))
    return ended


def _finish(
    connection: sa.Connection, batch: sa.Row[Any], outcomes: Mapping[int, tuple[Outcome, bytes]]
) -> UsageRecord:
    """Write the results of a locked batch's items, by number, and end the batch if they are its last."""
    finished = batch.succeeded + batch.failed
    columns: dict[str, Sequence[Any]] = {
        "batch": [batch.id] * len(outcomes),
        "number": list(outcomes),
        "sequence": range(finished + 1, finished + 1 + len(outcomes)),
        "body": [body for _, body in outcomes.values()],
        "failed": [isinstance(outcome, Failure) or None for outcome, _ in outcomes.values()],
    }
    insert_columns(connection, results, columns)
    answers = [outcome for outcome, _ in outcomes.values() if not isinstance(outcome, Failure)]
    usage = sum((answer.usage for answer in answers), Usage())
    counts = {
        "succeeded": batch.succeeded + len(answers),
        "failed": batch.failed + len(outcomes) - len(answers),
        "prompt_tokens": batch.prompt_tokens + usage.prompt_tokens,
        "cached_tokens": batch.cached_tokens + usage.cached_tokens,
        "completion_tokens": batch.completion_tokens + usage.completion_tokens,
    }
    update = batches.update().where(batches.c.id == batch.id)
    if finished + len(outcomes) < batch.total:
        connection.execute(update, counts)
    else:
        connection.execute(update.values(state=BatchStatus.ENDED.value, ended_at=Now()), counts)
        if counts["succeeded"]:
            choices = (choice for answer in answers if isinstance(answer, Generation) for choice in answer.choices)
            announce_end(connection, batch, cut_short=any(choice.finish_reason == "length" for choice in choices))
        else:
            first = sa.select(results.c.body).where(results.c.batch == batch.id, results.c.number == 0)
            announce_end(connection, batch, decode_failure(connection.execute(first).scalar_one()))
    return UsageRecord(Key(batch.key_id, batch.account), batch.model, Tier.BATCH, usage, len(answers))


def _to_ranges(positions: Iterable[int]) -> list[dict[str, int]]:
    """The positions as the fewest ranges."""
    runs: list[dict[str, int]] = []
    for position in sorted(positions):
        if runs and runs[-1]["stop"] == position:
            runs[-1]["stop"] += 1
        else:
            runs.append({"start": position, "stop": position + 1})
    return runs

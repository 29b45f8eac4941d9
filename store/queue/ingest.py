"""Stores a submitted batch: chunk by chunk behind a staging state, so that no lock is held for long."""

import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from slackwater.core.addresses import parse_url
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.events import EventType
from slackwater.core.schedule import UNSCHEDULED, Schedule
from slackwater.store import tables
from slackwater.store.accounts.keys import key_digest, require_token_budget
from slackwater.store.codec import REQUEST_VERSION, encode_request, encode_text, request_version
from slackwater.store.database import Database, Now, StoreUnavailable, advisory_lock, insert_columns, upsert
from slackwater.store.queue.batches import to_batch
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.events import NewEvent, announce
from slackwater.store.queue.order import ALWAYS_NEAR_S, NEAR_DEADLINE, order_key
from slackwater.store.queue.prefixes import PrefixOrder
from slackwater.store.queue.reservations import max_sequence_tokens
from slackwater.store.queue.retention import abandon
from slackwater.store.queue.work import estimate_work
from slackwater.store.tables import IS_OPEN, PENDING, STAGING, account_turns, batches, models, payloads, ranges
from slackwater.store.types import Batch, BatchStatus, Idempotency, Key, NewItem, OpenAIOrigin, Webhook
from slackwater.store.webhooks.endpoints import check_webhook_secret

CHUNK_ROWS = 1000
CHUNK_BYTES = 2 << 20
_MAX_SEQUENCE_TOKENS = 1 << 40

# Building a statement takes longer than running it, which is most of the cost of a small batch.
_CREATE = batches.insert().values(state=STAGING, staged_at=Now(), created_at=Now()).returning(batches.c.id)
_PUBLISH = (
    batches.update()
    .where(batches.c.id == sa.bindparam("batch"))
    .values(state=BatchStatus.QUEUED.value, staged_at=None)
    .returning(batches)
)
_OF_MODEL = sa.bindparam("of_model", type_=sa.Text)
# The batch joins the back of its account's queue, so a stream of new batches cannot starve an old one.
_ADD_RANGE = ranges.insert().values(
    model=_OF_MODEL,
    start=0,
    turn=sa.func.coalesce(sa.select(models.c.turn).where(models.c.name == _OF_MODEL).scalar_subquery(), 0),
)


@dataclass(frozen=True, slots=True)
class Chunk:
    table: sa.Table
    columns: Mapping[str, Sequence[Any]]
    full: bool
    request_version: int
    """The oldest version that can run every item that has been read so far."""
    one_sequence_each: bool
    """No item that has been read so far has more than one choice."""
    totals: Mapping[str, Any] = field(default_factory=dict)
    """Columns of the batch that depend on all of its items. They are known once every payload has been read."""


class Ingest:
    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def submit(
        self,
        key: Key,
        model: str,
        items: Iterable[NewItem],
        *,
        requested_model: str | None = None,
        idempotency: Idempotency | None = None,
        webhook: Webhook | None = None,
        pause: Callable[[], None] = lambda: None,
        reserve_bytes: int = 0,
        task: str = "generate",
        origin: OpenAIOrigin | None = None,
        schedule: Schedule = UNSCHEDULED,
        retry_of: str | None = None,
    ) -> Batch:
        """Queue a batch, whole or not at all. `model` is a catalogue name; `requested_model`, the client's name for it.

        `items` is read once, and may raise. `pause` runs between chunks, outside any transaction. A repeated
        idempotency key gives the first batch again, or `Kind.CONFLICT` if the digest differs. It raises
        `StoreFull` rather than leave less than `reserve_bytes` free, which accepted work needs for its results.
        """
        if webhook:
            parse_url(webhook.url)
            if webhook.secret is not None:
                check_webhook_secret(webhook.secret)
        if idempotency:
            with self._database.read() as connection:
                if earlier := earlier_batch(connection, key, idempotency):
                    return earlier
        require_token_budget(key)
        header = {
            **new_header(key, origin, schedule),
            "retry_of": retry_of,
            "model": model,
            "requested_model": requested_model or model,
            "task": task,
            "webhook_url": webhook.url if webhook else None,
            "webhook_secret": webhook.secret if webhook else None,
        }
        order = PrefixOrder()
        staged: int | None = None
        unwritten: list[Chunk] = []
        try:
            for chunk in chunks_of(items, order):
                self._database.require_free(reserve_bytes)
                unwritten.append(chunk)
                if chunk.full:
                    with self._database.write() as connection:
                        check_queue_cap(connection, key, len(order))
                        staged = _stage(connection, staged, header, unwritten)
                    unwritten.clear()
                    self._database.yield_write_lock()
                    pause()
            # A small batch gets this far without a write, and costs one transaction.
            with self._database.write() as connection:
                if idempotency:
                    # The key is taken only now, so a submit that died half way never blocks its own retry.
                    advisory_lock(connection, f"idempotency {key.account}")
                    if earlier := earlier_batch(connection, key, idempotency):
                        return earlier
                check_queue_cap(connection, key, len(order))
                row_id = _stage(connection, staged, header, unwritten)
                batch = publish(connection, row_id, len(order), chunk, idempotency_columns(idempotency))
            staged = None
        finally:
            if staged is not None:
                # If this fails too, `Retention.expire` finds the staged batch by its age.
                with suppress(StoreUnavailable), self._database.write() as connection:
                    abandon(connection, batches.c.public_id == header["public_id"], batches.c.state == STAGING)
        self._doorbell.ring(model)
        return batch


def new_header(key: Key, origin: OpenAIOrigin | None, schedule: Schedule) -> dict[str, Any]:
    """The columns of a new batch. Those that depend on the database's clock are SQL expressions."""
    header: dict[str, Any] = {
        "public_id": str(uuid.uuid4()),
        "account": key.account,
        "key_id": key.id,
        "trusted": key.admin,
        "priority": schedule.priority,
        "order_key": order_key(schedule.priority),
    }
    if origin:
        header |= {"api": origin.api, "details": origin.details}
    if schedule.not_before is not None:
        header |= {"not_before": schedule.not_before, "held_at": sa.case((Now() < schedule.not_before, Now()))}
    if schedule.window_s:
        header["deadline"] = Now() + schedule.window_s
        if schedule.window_s <= ALWAYS_NEAR_S:  # It cannot wait for the tasks process to find that out.
            header["order_key"] = sa.cast(header["deadline"], sa.BigInteger) + NEAR_DEADLINE
    return header


def idempotency_columns(idempotency: Idempotency | None) -> dict[str, bytes]:
    return {"idempotency_key": key_digest(idempotency.key), "body_digest": idempotency.digest} if idempotency else {}


def chunks_of(items: Iterable[NewItem], order: PrefixOrder) -> Iterator[Chunk]:
    """The payloads as they come, then the item rows, whose order is known only once every payload has been seen."""
    rows: list[tuple[int, bytes | None, bytes]] = []
    sequences, estimates = array("i"), array("i")
    size, version, one_each, most_tokens = 0, 1, True, 0.0

    def of_payloads(*, full: bool) -> Chunk:
        columns = dict(zip(("number", "external_reference", "body"), zip(*rows, strict=True), strict=True))
        return Chunk(payloads, columns, full, version, one_each)

    for number, item in enumerate(items):
        try:
            body = encode_request(item.request)
        except UnicodeEncodeError:
            message = f"Item {number} holds half of a UTF-16 surrogate pair; send whole Unicode characters."
            raise RequestError(Kind.INVALID_REQUEST, message, f"requests[{number}]") from None
        reference = None if item.external_reference is None else encode_text(item.external_reference)
        order.add(body)
        estimates.append(estimate_work(item.request))
        most_tokens = max(most_tokens, max_sequence_tokens(item.request, len(body)))
        if isinstance(item.request, Failure):
            sequences.append(1)
        else:
            sequences.append(item.request.choices)
            one_each &= sequences[-1] == 1
            if version < REQUEST_VERSION:
                version = max(version, request_version(item.request))
        rows.append((number, reference, body))
        size += len(body) + len(reference or b"")
        if len(rows) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield of_payloads(full=True)
            rows, size = [], 0
    if rows:
        yield of_payloads(full=False)
    numbers = order.numbers()
    if not numbers:
        raise RequestError(Kind.INVALID_REQUEST, "`requests` is empty; send at least one request.", "requests")
    totals = {
        "item_estimate": sum(estimates) // len(estimates),
        "max_sequence_tokens": int(most_tokens) if most_tokens < _MAX_SEQUENCE_TOKENS else None,
    }
    for start in range(0, len(numbers), CHUNK_ROWS):
        part = numbers[start : start + CHUNK_ROWS]
        columns = {
            "position": range(start, start + len(part)),
            "number": part,
            "sequences": [sequences[number] for number in part],
            "estimate": [estimates[number] for number in part],
        }
        yield Chunk(tables.items, columns, len(part) == CHUNK_ROWS, version, one_each, totals)


def check_queue_cap(connection: sa.Connection, key: Key, more: int) -> None:
    if key.max_queued_items is None:
        return
    advisory_lock(connection, f"cap {key.id}")
    queued = connection.scalar(sa.select(sa.func.sum(PENDING)).where(IS_OPEN, batches.c.key_id == key.id)) or 0
    if queued + more > key.max_queued_items:
        limit = f"This key may have {key.max_queued_items:,} items queued and has {queued:,}"
        raise RequestError(Kind.OVER_QUOTA, f"{limit}; send fewer, or wait for some to finish.")


def _stage(connection: sa.Connection, batch: int | None, header: dict[str, Any], chunks: list[Chunk]) -> int:
    if batch is None:
        expressions = {name: value for name, value in header.items() if isinstance(value, sa.ColumnElement)}
        parameters = {name: value for name, value in header.items() if name not in expressions}
        batch = int(
            connection.execute(_CREATE.values(expressions) if expressions else _CREATE, parameters).scalar_one()
        )
    else:
        touch = batches.update().where(batches.c.id == batch, batches.c.state == STAGING).values(staged_at=Now())
        if not connection.execute(touch).rowcount:
            raise RequestError(Kind.UNAVAILABLE, "The submit stalled for too long and was dropped; send it again.")
    for chunk in chunks:
        insert_columns(connection, chunk.table, {"batch": [batch] * len(chunk.columns["number"]), **chunk.columns})
    return batch


def publish(connection: sa.Connection, batch: int, total: int, last: Chunk, columns: Mapping[str, Any]) -> Batch:
    """Make a batch visible and ready to be claimed, once its `last` chunk is stored."""
    values = {"batch": batch, "total": total, "request_version": last.request_version, **last.totals, **columns}
    row = connection.execute(_PUBLISH, values).one()
    owner = {"model": row.model, "account": row.account}
    connection.execute(upsert(connection, account_turns).on_conflict_do_nothing(), owner)
    whole = {"batch": batch, "stop": total, "one_sequence_each": last.one_sequence_each}
    connection.execute(_ADD_RANGE, {"of_model": row.model, "account": row.account, **whole})
    announce(connection, [NewEvent(row, EventType.QUEUED)])
    return to_batch(row)


def earlier_batch(connection: sa.Connection, key: Key, idempotency: Idempotency) -> Batch | None:
    row = connection.execute(
        sa.select(batches).where(
            batches.c.account == key.account, batches.c.idempotency_key == key_digest(idempotency.key)
        )
    ).first()
    if row and row.body_digest != idempotency.digest:
        message = "This Idempotency-Key was already used for a different request; send a new key."
        raise RequestError(Kind.CONFLICT, message, "Idempotency-Key")
    return to_batch(row) if row else None

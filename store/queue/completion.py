"""Stores results with their counts, and ends a batch with its last one. Many batches share each statement."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.invalid_output import InvalidOutput
from slackwater.core.requests import Tier
from slackwater.core.results import Generation, Usage
from slackwater.store.accounts.usage import MAX_COUNT
from slackwater.store.bulk import InKeys, pack_keys, update_columns
from slackwater.store.codec import decode_failure, decode_prices
from slackwater.store.database import insert_columns
from slackwater.store.queue.endings import Ending, announce_ends
from slackwater.store.tables import batches, results
from slackwater.store.types import BatchStatus, Key, Outcome, UsageRecord

Outcomes = Mapping[int, tuple[Outcome, bytes]]
"""Outcomes with their bytes, by item number."""

_RESULT = ("batch", "number", "sequence", "body", "failed")
_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_PROGRESS = ("succeeded", "failed", *_TOKENS, "nanodollars", "progressed_at")
_STORED = sa.select(results.c.batch, results.c.body).where(InKeys(results.c.batch, results.c.number))


def finish(connection: sa.Connection, batch: sa.Row[Any], outcomes: Outcomes) -> list[UsageRecord]:
    return finish_batches(connection, [(batch, outcomes)])


def finish_batches(connection: sa.Connection, finished: Iterable[tuple[sa.Row[Any], Outcomes]]) -> list[UsageRecord]:
    """Write the results of locked batches' items, and end each batch whose last results they are."""
    rows: list[tuple[Any, ...]] = []
    running: dict[int, tuple[Any, ...]] = {}
    ended: dict[int, tuple[Any, ...]] = {}
    endings: list[Ending] = []
    all_failed: list[sa.Row[Any]] = []
    used: dict[tuple[str, str, str], list[tuple[Usage, int, int | None]]] = defaultdict(list)
    prices_of = cache(decode_prices)
    for batch, outcomes in finished:
        sequence, answers = batch.succeeded + batch.failed, []
        for number, (outcome, body) in outcomes.items():
            sequence += 1
            rows.append((batch.id, number, sequence, body, isinstance(outcome, Failure) or None))
            if not isinstance(outcome, Failure):
                answers.append(outcome)
        billed = [*answers, *(outcome for outcome, _ in outcomes.values() if isinstance(outcome, InvalidOutput))]
        usage, prices = _sum(each.usage for each in billed), prices_of(batch.prices)
        cost = prices.nanodollars(usage, Tier.BATCH) if prices else None
        if billed:
            used[batch.key_id, batch.account, batch.model].append((usage, len(billed), cost))
        succeeded = batch.succeeded + len(answers)
        progress = (
            succeeded,
            sequence - succeeded,
            batch.prompt_tokens + usage.prompt_tokens,
            batch.cached_tokens + usage.cached_tokens,
            batch.completion_tokens + usage.completion_tokens,
            batch.nanodollars if cost is None else min((batch.nanodollars or 0) + cost, MAX_COUNT),
            batch.now,
        )
        if sequence < batch.total:
            running[batch.id] = progress
            continue
        ended[batch.id] = (*progress, BatchStatus.ENDED.value, batch.now)
        if succeeded:
            choices = (choice for answer in answers if isinstance(answer, Generation) for choice in answer.choices)
            endings.append(Ending(batch, None, any(choice.finish_reason == "length" for choice in choices)))
        else:
            all_failed.append(batch)
    if rows:
        insert_columns(connection, results, _by_column(_RESULT, rows))
    if running:
        update_columns(connection, batches, list(running), _by_column(_PROGRESS, running.values()))
    if ended:
        update_columns(connection, batches, list(ended), _by_column((*_PROGRESS, "state", "ended_at"), ended.values()))
        announce_ends(connection, endings + _failed_endings(connection, all_failed))
    return [_usage_record(*payer, parts) for payer, parts in used.items()]


def _usage_record(key_id: str, account: str, model: str, parts: list[tuple[Usage, int, int | None]]) -> UsageRecord:
    """`parts` has the usage, requests and cost of several batches, all at the same prices."""
    usages, requests, costs = zip(*parts, strict=True)
    cost = None if costs[0] is None else sum(costs)
    return UsageRecord(Key(key_id, account), model, Tier.BATCH, _sum(usages), sum(requests), cost)


def _failed_endings(connection: sa.Connection, failed: list[sa.Row[Any]]) -> list[Ending]:
    """A batch in which no item succeeded is announced with the failure of its first item."""
    if not failed:
        return []
    first = dict(connection.execute(_STORED, pack_keys((batch.id, 0) for batch in failed)).all())
    return [Ending(batch, decode_failure(first[batch.id])) for batch in failed]


def _sum(usages: Iterable[Usage]) -> Usage:
    prompt = cached = completion = 0
    for usage in usages:
        prompt += usage.prompt_tokens
        cached += usage.cached_tokens
        completion += usage.completion_tokens
    return Usage(prompt, cached, completion)


def _by_column(names: Sequence[str], rows: Iterable[tuple[Any, ...]]) -> dict[str, Sequence[Any]]:
    return dict(zip(names, zip(*rows, strict=True), strict=True))

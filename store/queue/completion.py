"""Stores results with their counts, and ends a batch with its last one."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.requests import Tier
from slackwater.core.results import Generation, Usage
from slackwater.store.codec import decode_failure
from slackwater.store.database import Now, insert_columns
from slackwater.store.queue.endings import announce_end
from slackwater.store.tables import batches, results
from slackwater.store.types import BatchStatus, Key, Outcome, UsageRecord


def finish(connection: sa.Connection, batch: sa.Row[Any], outcomes: Mapping[int, tuple[Outcome, bytes]]) -> UsageRecord:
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

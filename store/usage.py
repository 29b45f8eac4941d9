"""Tokens used, by account, key, model, tier and UTC day."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

import sqlalchemy as sa

from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store.database import Database, upsert
from slackwater.store.tables import api_keys, usage
from slackwater.store.types import Key, UsageRecord

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


class UsageLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, records: Iterable[UsageRecord]) -> None:
        """Count sync requests, many in one transaction. Queued ones are counted with their results."""
        if records := list(records):
            with self._database.write() as connection:
                add_usage(connection, records)

    def totals(self, account: str) -> list[UsageRecord]:
        """One record for each key, model and tier that the account has used."""
        groups = (usage.c.key_id, api_keys.c.admin, usage.c.model, usage.c.tier)
        query = (
            sa.select(*groups, *(sa.cast(sa.func.sum(usage.c[name]), sa.BigInteger).label(name) for name in _COUNTS))
            .join_from(usage, api_keys, api_keys.c.id == usage.c.key_id)
            .where(usage.c.account == account)
            .group_by(*groups)
            .order_by(*groups)
        )
        with self._database.read() as connection:
            return [
                UsageRecord(
                    Key(row.key_id, account, row.admin),
                    row.model,
                    Tier(row.tier),
                    Usage(row.prompt_tokens, row.cached_tokens, row.completion_tokens),
                    row.requests,
                )
                for row in connection.execute(query)
            ]


def add_usage(connection: sa.Connection, records: Iterable[UsageRecord]) -> None:
    sums: dict[tuple[str, str, str, str], Counter[str]] = defaultdict(Counter)
    for record in records:
        sums[record.key.account, record.key.id, record.model, record.tier.value].update(
            requests=record.requests,
            prompt_tokens=record.usage.prompt_tokens,
            cached_tokens=record.usage.cached_tokens,
            completion_tokens=record.usage.completion_tokens,
        )
    if not sums:
        return
    insert = upsert(connection, usage)
    add = insert.on_conflict_do_update(
        index_elements=list(usage.primary_key), set_={name: usage.c[name] + insert.excluded[name] for name in _COUNTS}
    )
    day = datetime.now(UTC).date()
    # Rows are locked in one order, or two flushes would deadlock.
    for (account, key_id, model, tier), counts in sorted(sums.items()):
        connection.execute(
            add, {"account": account, "key_id": key_id, "model": model, "tier": tier, "day": day, **counts}
        )

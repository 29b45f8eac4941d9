"""Makes a claim keep to the budgets.

Each leased item reserves the most that it could use. A claim takes another item only while usage and reservations
together are below the budget, so queued work passes a budget by less than one item. Reservations are summed from the
leased items when a claim needs them, so no crash can leave one behind.
"""

import math
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.requests import EncodeRequest, Request, Tier
from slackwater.core.results import Usage
from slackwater.store.accounts.budgets import SPENT_THIS_MONTH, TOKENS_USED
from slackwater.store.codec import decode_prices
from slackwater.store.database import advisory_lock
from slackwater.store.tables import IS_LEASED, accounts, api_keys, batches, items, models

_TEMPLATE_TOKENS = 512
"""What a chat template or an encoder's prompt may add to a request's own text."""
_UNKNOWN_CONTEXT_TOKENS = 131_072
"""Stands in for the context length of an attached server that does not report one."""

HAS_BUDGET = accounts.c.monthly_budget.is_not(None) | (
    sa.select(api_keys.c.id)
    .where(api_keys.c.account == accounts.c.id, api_keys.c.token_budget.is_not(None))
    .correlate(accounts)
    .limit(1)
    .scalar_subquery()
    .is_not(None)
)
_BY_BATCH = (
    sa.select(items.c.batch, sa.func.sum(items.c.sequences).label("sequences"))
    .where(IS_LEASED)
    # `+ 0` keeps the query planner off the primary key, by which it would read every item.
    .group_by(items.c.batch + 0, items.c.batch)
    .subquery()
)
_LEASED = sa.select(batches.c.key_id, batches.c.model, batches.c.max_sequence_tokens, _BY_BATCH.c.sequences).where(
    batches.c.id == _BY_BATCH.c.batch, batches.c.account == sa.bindparam("account")
)
_TOKENS_LEFT = sa.select(api_keys.c.id, api_keys.c.token_budget - TOKENS_USED).where(
    api_keys.c.account == sa.bindparam("account"), api_keys.c.token_budget.is_not(None)
)
_MONEY_LEFT = sa.select(accounts.c.monthly_budget - SPENT_THIS_MONTH).where(
    accounts.c.id == sa.bindparam("account"), accounts.c.monthly_budget.is_not(None)
)
_MODELS = sa.select(models.c.name, models.c.context_length, models.c.prices).where(
    models.c.name.in_(sa.bindparam("names", expanding=True))
)


def max_sequence_tokens(request: Request | Failure, stored_bytes: int) -> float:
    """The most tokens that one sequence of a request can use, or infinity if only the context length limits them.

    A token is at least one byte, and the stored request holds all of the prompt's text.
    """
    if isinstance(request, Failure):
        return 0
    if isinstance(request, EncodeRequest):
        return stored_bytes + len(request.texts) * (_TEMPLATE_TOKENS + 4 * len(request.query or ""))
    if request.images or request.sampling.max_tokens is None:
        return math.inf
    return stored_bytes + _TEMPLATE_TOKENS + request.sampling.max_tokens


class Reservations:
    """What one account may still lease in a claim for `model`."""

    def __init__(self, connection: sa.Connection, account: str, model: str) -> None:
        # Leases are read before usage. An item that finishes in between is then counted twice, and never missed.
        leased = connection.execute(_LEASED, {"account": account}).all()
        self._tokens_left: dict[str, int] = dict(connection.execute(_TOKENS_LEFT, {"account": account}).all())
        self._money_left: int | None = connection.scalar(_MONEY_LEFT, {"account": account})
        names = {"names": list({model, *(row.model for row in leased)})}
        self._models: dict[str, Any] = {row.name: row for row in connection.execute(_MODELS, names)}
        self.blocked_keys = {key_id for key_id, left in self._tokens_left.items() if left <= 0}
        """The keys that may lease nothing more. It grows as items are reserved."""
        for row in leased:
            self.reserve(row.key_id, row.model, row.max_sequence_tokens, row.sequences)

    @property
    def account_blocked(self) -> bool:
        return self._money_left is not None and self._money_left <= 0

    def reserve(self, key_id: str, model: str, max_sequence_tokens: int | None, sequences: int) -> None:
        found = self._models.get(model)
        context_length = (found and found.context_length) or _UNKNOWN_CONTEXT_TOKENS
        tokens = int(sequences) * (context_length if max_sequence_tokens is None else max_sequence_tokens)
        if key_id in self._tokens_left:
            self._tokens_left[key_id] -= tokens
            if self._tokens_left[key_id] <= 0:
                self.blocked_keys.add(key_id)
        if self._money_left is not None and found and (prices := decode_prices(found.prices)):
            kinds = Usage(tokens, 0, 0), Usage(tokens, tokens, 0), Usage(0, 0, tokens)
            self._money_left -= max(prices.nanodollars(usage, Tier.BATCH) for usage in kinds)


def lock_and_read(connection: sa.Connection, account_ids: Collection[str], model: str) -> dict[str, Reservations]:
    """The locks keep claims for two models from reserving the same part of a budget."""
    for account in sorted(account_ids):
        advisory_lock(connection, f"budget {account}")
    return {account: Reservations(connection, account, model) for account in account_ids}

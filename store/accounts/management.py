"""Accounts and their keys, as an operator manages them."""

from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError
from slackwater.store.accounts.budgets import SPENT_THIS_MONTH, TOKEN_BUDGET_SPENT, TOKENS_USED
from slackwater.store.database import Database, Now
from slackwater.store.tables import accounts, api_keys


@dataclass(frozen=True, slots=True)
class KeyDetails:
    """A key with its limits. A limit that is null does not apply."""

    id: str
    account: str
    """The account's name."""
    name: str
    hint: str
    """The secret's last characters."""
    admin: bool
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    models: list[str] | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    token_budget: int | None
    tokens_used: int
    max_queued_items: int | None
    tier: str | None


@dataclass(frozen=True, slots=True)
class AccountDetails:
    id: str
    name: str
    weight: float
    """Accounts that have work waiting share a model in proportion to their weights."""
    monthly_budget: float | None
    """In dollars for each calendar month in UTC; null if there is none."""
    spent_this_month: float


_ACCOUNTS = sa.select(
    accounts.c.id, accounts.c.name, accounts.c.weight, accounts.c.monthly_budget, SPENT_THIS_MONTH
).order_by(accounts.c.name)
_DERIVED = {"account": accounts.c.name, "tokens_used": TOKENS_USED}
_DETAILS = (
    sa.select(*(_DERIVED[each.name] if each.name in _DERIVED else api_keys.c[each.name] for each in fields(KeyDetails)))
    .join_from(api_keys, accounts)
    .order_by(accounts.c.name, api_keys.c.created_at)
)


class Accounts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self) -> dict[str, str]:
        """Each account's name by its id, sorted by name."""
        with self._database.read() as connection:
            return dict(connection.execute(sa.select(accounts.c.id, accounts.c.name).order_by(accounts.c.name)).all())

    def all(self) -> list[AccountDetails]:
        """Sorted by name."""
        return self._read_accounts(_ACCOUNTS)

    def get(self, account_id: str) -> AccountDetails:
        return self._read_accounts(_ACCOUNTS.where(accounts.c.id == account_id))[0]

    def named(self, name: str) -> AccountDetails:
        for details in self._read_accounts(_ACCOUNTS.where(accounts.c.name == name)):
            return details
        raise RequestError(Kind.NOT_FOUND, "No account has this name; list the accounts to see theirs.")

    def change(self, name: str, **changes: Any) -> AccountDetails:
        """`changes` are `weight` and `monthly_budget`, as `AccountDetails` has them."""
        if changes.get("monthly_budget") is not None:
            changes["monthly_budget"] = round(1e9 * changes["monthly_budget"])
        if "monthly_budget" in changes and changes["monthly_budget"] is None:
            changes["announced_percent"] = 0
        if changes:
            with self._database.write() as connection:
                connection.execute(accounts.update().where(accounts.c.name == name).values(changes))
        return self.named(name)

    def keys(self) -> list[KeyDetails]:
        return self._read(_DETAILS)

    def key(self, key_id: str) -> KeyDetails:
        for details in self._read(_DETAILS.where(api_keys.c.id == key_id)):
            return details
        raise RequestError(Kind.NOT_FOUND, "No key has this id; list the keys to see theirs.")

    def spent_keys(self) -> list[KeyDetails]:
        """The keys that are refused only because they have spent their token budget."""
        unexpired = sa.func.coalesce(api_keys.c.expires_at > Now(), True)
        return self._read(_DETAILS.where(api_keys.c.revoked_at.is_(None), unexpired, TOKEN_BUDGET_SPENT))

    def change_key(self, key_id: str, **rules: Any) -> KeyDetails:
        if self.key(key_id).admin:
            message = "The admin key has no rules and cannot be revoked; replace it with SLACKWATER_ADMIN_KEY."
            raise RequestError(Kind.INVALID_REQUEST, message)
        if rules:
            with self._database.write() as connection:
                connection.execute(api_keys.update().where(api_keys.c.id == key_id).values(rules))
        return self.key(key_id)

    def revoke_key(self, key_id: str) -> KeyDetails:
        """A revoked key's batches still run, and the account's other keys can read them."""
        return self.change_key(key_id, revoked_at=sa.func.coalesce(api_keys.c.revoked_at, Now()))

    def _read_accounts(self, query: sa.Executable) -> list[AccountDetails]:
        with self._database.read() as connection:
            return [
                AccountDetails(account_id, name, weight, None if budget is None else budget / 1e9, spent / 1e9)
                for account_id, name, weight, budget, spent in connection.execute(query)
            ]

    def _read(self, query: sa.Executable) -> list[KeyDetails]:
        with self._database.read() as connection:
            return [KeyDetails(*row) for row in connection.execute(query)]

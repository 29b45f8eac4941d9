"""The audit log of operators' actions."""

import logging
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from slackwater.store.database import Database, Now
from slackwater.store.tables import admin_actions

log = logging.getLogger(__name__)

_TIME_FIELDS = ("expires_at", "not_before", "deadline")
_BREAKS_A_LINE = ("Cc", "Cs", "Zl", "Zp")
"""Unicode's categories for control characters, lone surrogates, and line and paragraph separators."""


@dataclass(frozen=True, slots=True)
class AdminAction:
    id: int
    at: float
    source: str
    action: str


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, source: str, action: str) -> None:
        """The action is logged before it is stored, so that a database failure cannot hide it."""
        log.info("Admin action from %s: %s", source, action)
        with self._database.write() as connection:
            connection.execute(admin_actions.insert().values(at=Now(), source=source, action=action))

    def list(self, limit: int, before: int | None = None) -> list[AdminAction]:
        """Newest first."""
        query = sa.select(admin_actions).order_by(admin_actions.c.id.desc()).limit(limit)
        with self._database.read() as connection:
            return [
                AdminAction(*row)
                for row in connection.execute(query.where(admin_actions.c.id < before) if before else query)
            ]


def quoted(text: str) -> str:
    """A name as it was typed, except for characters that would break the log's line."""
    shown = (ascii(char)[1:-1] if unicodedata.category(char) in _BREAKS_A_LINE else char for char in text)
    return f"“{''.join(shown)}”"


def describe_key(key_id: str, account: str, name: str) -> str:
    return f"the key {f'{quoted(name)} ({key_id})' if name else key_id} of {account}"


def describe_new_key(key_id: str, account: str, rules: Mapping[str, Any]) -> str:
    limits = "; ".join(
        f"{name} {_shown(name, value)}" for name, value in rules.items() if name != "name" and value is not None
    )
    return f"Created {describe_key(key_id, account, rules.get('name', ''))}{limits and f', with {limits}'}"


def describe_change(subject: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Names each field of `after` that differs from `before`, with both its values."""
    changes = [
        f"{name} from {_shown(name, before.get(name))} to {_shown(name, value)}"
        for name, value in after.items()
        if value != before.get(name)
    ]
    return f"Changed {subject}: {'; '.join(changes)}" if changes else f"Left {subject} unchanged"


def _shown(name: str, value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return str(value).lower()
        case str():
            return quoted(value)
        case list() | tuple():
            return ", ".join(_shown(name, each) for each in value) or "none"
        case int() | float() if name in _TIME_FIELDS:
            return f"{datetime.fromtimestamp(value, UTC):%Y-%m-%d %H:%M:%S} UTC"
        case int() | float():
            return f"{value:,}".removesuffix(".0")
        case _:
            return str(value)

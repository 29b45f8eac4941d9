"""The audit log of operators' actions."""

import logging
from dataclasses import dataclass

import sqlalchemy as sa

from slackwater.store.database import Database, Now
from slackwater.store.tables import admin_actions

log = logging.getLogger(__name__)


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

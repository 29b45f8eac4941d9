"""The whole installation in a few figures, for metrics, health checks and the dashboard."""

from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from slackwater.core.results import Usage
from slackwater.store.database import Database, Now, upsert
from slackwater.store.tables import IS_LEASED, IS_OPEN, PENDING, batches, deliveries, items, task_loops, usage


class Backlog(NamedTuple):
    items: int
    """Items that were accepted and have no result yet, leased ones included."""
    oldest_s: float


@dataclass(frozen=True, slots=True)
class StoreMetrics:
    backlogs: dict[str, Backlog]
    """By model; one with no open batch is left out."""
    leased: dict[str, int]
    """By worker id."""
    usage: dict[tuple[str, str], Usage]
    """By model and tier, since the installation began."""
    deliveries: dict[str, int]
    """By state."""
    overdue_s: float
    """How long the most overdue delivery has been due."""
    task_loops: int
    free_bytes: int | None


class Overview:
    def __init__(self, database: Database) -> None:
        self._database = database

    def metrics(self) -> StoreMetrics:
        backlogs, leased = self.backlogs(), self.leased()
        sums = (sa.func.sum(usage.c[name]) for name in ("prompt_tokens", "cached_tokens", "completion_tokens"))
        used = sa.select(usage.c.model, usage.c.tier, *sums).group_by(usage.c.model, usage.c.tier)
        states = sa.select(deliveries.c.state, sa.func.count()).group_by(deliveries.c.state)
        overdue = sa.select(Now() - sa.func.min(deliveries.c.due_at)).where(deliveries.c.due_at.is_not(None))
        loops, free_bytes = len(self.task_loops()), self._database.free_bytes()
        with self._database.read() as connection:
            return StoreMetrics(
                backlogs=backlogs,
                leased=leased,
                usage={(model, tier): Usage(*map(int, sums)) for model, tier, *sums in connection.execute(used)},
                deliveries=dict(connection.execute(states).all()),
                overdue_s=max(connection.scalar(overdue) or 0.0, 0.0),
                task_loops=loops,
                free_bytes=free_bytes,
            )

    def backlogs(self) -> dict[str, Backlog]:
        query = sa.select(batches.c.model, sa.func.sum(PENDING), Now() - sa.func.min(batches.c.created_at))
        with self._database.read() as connection:
            rows = connection.execute(query.where(IS_OPEN, batches.c.total > 0).group_by(batches.c.model))
            return {model: Backlog(int(count), age_s) for model, count, age_s in rows}

    def leased(self) -> dict[str, int]:
        query = sa.select(items.c.worker, sa.func.count()).where(IS_LEASED).group_by(items.c.worker)
        with self._database.read() as connection:
            return dict(connection.execute(query).all())

    def is_unused(self) -> bool:
        with self._database.read() as connection:
            return not connection.scalar(sa.select(sa.exists().select_from(usage) | sa.exists().select_from(batches)))

    def task_loops(self) -> list[str]:
        """The names of the background task loops that are alive."""
        with self._database.read() as connection:
            return list(connection.scalars(sa.select(task_loops.c.name).where(task_loops.c.expires_at > Now())))

    def renew_task_loop(self, name: str, valid_s: float) -> None:
        with self._database.write() as connection:
            renewal = {"expires_at": Now() + valid_s}
            insert = upsert(connection, task_loops).values(name=name, **renewal)
            connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=renewal))
            expired = sa.select(task_loops.c.name).where(task_loops.c.expires_at < Now())
            connection.execute(
                task_loops.delete().where(task_loops.c.name.in_(expired.with_for_update(skip_locked=True)))
            )

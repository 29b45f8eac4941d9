"""Copies a SQLite installation into PostgreSQL, whole or not at all."""

from collections.abc import Callable

import sqlalchemy as sa

from slackwater.core.errors import SlackwaterError
from slackwater.store import tables
from slackwater.store.database import Database

_CHUNK_ROWS = 500
# These describe processes and logins. Without their workers' rows, leased items go back at the first sweep.
_LEFT_BEHIND = (tables.workers, tables.task_loops, tables.sessions)


def copy_database(source: Database, target: Database, on_table: Callable[[str, int], None]) -> None:
    """Both databases must be migrated. The source is only read, under its write lock so that it cannot change."""
    copied = [table for table in tables.metadata.sorted_tables if table not in _LEFT_BEHIND]
    with source.write() as reading, target.write() as writing:
        writing.exec_driver_sql(f"LOCK TABLE {', '.join(table.name for table in copied)} IN EXCLUSIVE MODE")
        writing.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0")
        if any(writing.scalar(sa.select(sa.exists().select_from(table))) for table in copied):
            raise SlackwaterError("The target database is in use already; create an empty one, and copy into that.")
        for table in copied:
            count = 0
            for rows in reading.execute(sa.select(table)).mappings().partitions(_CHUNK_ROWS):
                writing.execute(table.insert(), [dict(row) for row in rows])
                count += len(rows)
            on_table(table.name, count)
        # SQLite remembers the ids of deleted rows too, so none is ever used twice.
        for name, last in reading.exec_driver_sql("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
            writing.execute(sa.select(sa.func.setval(sa.func.pg_get_serial_sequence(name, "id"), last)))
        writing.exec_driver_sql(f"ANALYZE {', '.join(table.name for table in copied)}")

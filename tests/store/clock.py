"""Gives a real database a clock that a test sets."""

from datetime import UTC, datetime

import sqlalchemy as sa

from slackwater.store.accounts import budgets

_POSTGRESQL = """
CREATE TABLE IF NOT EXISTS test_clock AS SELECT 0::float8 AS seconds;
CREATE OR REPLACE FUNCTION public.statement_timestamp() RETURNS timestamptz LANGUAGE sql STABLE
AS 'SELECT to_timestamp(seconds) FROM test_clock'
"""


def at(text):
    return datetime.fromisoformat(text).timestamp()


class Clock:
    """It replaces the SQL function that `Now` calls, so every statement runs as it is."""

    def __init__(self, store, monkeypatch, now):
        self._engine, self._sqlite = store.database.engine, store.database.file is not None
        if not self._sqlite:
            self._execute(_POSTGRESQL)

        @sa.event.listens_for(self._engine, "connect")
        def use_this_clock(connection, _):
            if self._sqlite:
                connection.create_function("julianday", 1, lambda _: self.now / 86400 + 2440587.5)
            else:
                connection.execute("SET search_path = public, pg_catalog")

        self._engine.dispose()
        monkeypatch.setattr(budgets, "today", lambda: datetime.fromtimestamp(self.now, UTC).date())
        self.set(now)

    def set(self, now):
        self.now = now
        if not self._sqlite:
            self._execute(f"UPDATE test_clock SET seconds = {now!r}")

    def advance(self, seconds):
        self.set(self.now + seconds)

    def _execute(self, statement):
        with self._engine.connect() as connection:
            connection.exec_driver_sql(statement)

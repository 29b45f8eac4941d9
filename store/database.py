"""Connections and transactions. Whatever differs between SQLite and PostgreSQL is in this file."""

import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles

from slackwater.core.errors import Kind, RequestError, StartupError

LOCK_WAIT_S = 30


class StoreUnavailable(RequestError):
    """The database cannot be reached or written. The cause, which is for the operator, is chained."""

    def __init__(self) -> None:
        super().__init__(Kind.UNAVAILABLE, "The database is unavailable; try again shortly.")


class Now(sa.FunctionElement[float]):
    """Seconds since the epoch on the database's clock, so that hosts need not agree on the time."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that takes ON CONFLICT."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def serialize(connection: sa.Connection, name: str) -> None:
    """Keep other write transactions that pass this name waiting until ours ends. SQLite's always do."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url)
        self._sqlite = self.engine.dialect.name == "sqlite"

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection outside any transaction: each statement sees the latest commit and blocks no writer."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (sa.exc.OperationalError, sa.exc.TimeoutError) as error:
            raise StoreUnavailable from error
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise StoreUnavailable from error
            raise

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction. SQLite ignores FOR UPDATE, so there it takes the write lock before it reads."""
        with self.read() as connection, connection.begin():
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._sqlite else "BEGIN ISOLATION LEVEL READ COMMITTED")
            yield connection

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def migrate(self) -> None:
        # Alembic takes long to import, and a process that only uses the store does not need it.
        from slackwater.migrations import upgrade

        try:
            if self._sqlite:
                self._prepare_file()
            with self.write() as connection:
                serialize(connection, "migrate")
                upgrade(connection)
        except (StoreUnavailable, sa.exc.DBAPIError, OSError) as error:
            cause = error.__cause__ if isinstance(error, StoreUnavailable) else error
            reason = str(getattr(cause, "orig", cause)).splitlines()[0]
            where = self.engine.url.set(query={}).render_as_string(hide_password=True)
            raise StartupError(f"Cannot open the database at {where}: {reason}") from error

    def close(self) -> None:
        self.engine.dispose()

    def _prepare_file(self) -> None:
        path = Path(str(self.engine.url.database))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # It holds prompts and signing secrets.
        deadline = time.monotonic() + LOCK_WAIT_S
        with self.read() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except sa.exc.OperationalError as error:
                    # When two processes switch a new file to WAL at once, SQLite refuses one without waiting.
                    busy = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                    if not busy or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)


def _create_engine(text: str) -> sa.Engine:
    """Both drivers run in autocommit, and `Database.write` begins transactions itself."""
    refusal = StartupError("The database URL must look like postgresql://user:password@host/name or sqlite:///path.")
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise refusal from None
    arguments: dict[str, Any]
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        arguments = {"isolation_level": None, "timeout": LOCK_WAIT_S}
        setup = ["PRAGMA synchronous = FULL", "PRAGMA foreign_keys = ON", f"PRAGMA journal_size_limit = {64 << 20}"]
    elif url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "5", **url.query})
        arguments = {"autocommit": True}
        setup = [
            # A plan cached while the tables were tiny makes claims slow once they are not.
            "SET plan_cache_mode = force_custom_plan",
            # A frozen process must not keep its row locks for ever.
            f"SET idle_in_transaction_session_timeout = '{LOCK_WAIT_S}s'",
        ]
    else:
        raise refusal
    engine = sa.create_engine(
        url, connect_args=arguments, hide_parameters=True, pool_size=8, pool_pre_ping=url.drivername != "sqlite"
    )

    @sa.event.listens_for(engine, "connect")
    def set_up(connection: Any, _: object) -> None:
        for statement in setup:
            connection.execute(statement)

    return engine

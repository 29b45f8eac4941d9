"""Connections and transactions. Whatever differs between SQLite and PostgreSQL is in this file."""

import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles

from slackwater.core.errors import Kind, RequestError, StartupError

LOCK_WAIT_S = 30
_IDLE_TIMEOUT_S = 10
"""PostgreSQL drops a client that is silent for this long in a transaction, and we drop a server that is. It is well
under a lease, so that workers that wait for a frozen process's locks do not lose their own leases meanwhile."""
_POSTGRESQL_DISK_FULL, _POSTGRESQL_READ_ONLY = "53100", "25006"


class StoreUnavailable(RequestError):
    """The database cannot be reached or written. The cause, which is for the operator, is chained."""

    kind, message = Kind.UNAVAILABLE, "The database is unavailable; try again shortly."

    def __init__(self) -> None:
        super().__init__(self.kind, self.message)


class StoreFull(StoreUnavailable):
    kind = Kind.STORAGE_FULL
    message = "The database's disk is full, so nothing was stored; delete old batches or free space, and try again."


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
    return _upsert(connection.dialect.name, table)


@cache  # SQLAlchemy takes longer to build a statement's `excluded` than the database takes to run it.
def _upsert(dialect: str, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def upsert_sums(
    connection: sa.Connection, table: sa.Table, summed: tuple[str, ...], cap: int | None = None
) -> sa.Insert:
    """An INSERT that, if a row has the same primary key, adds to that row's `summed` columns instead, up to `cap`."""
    return _upsert_sums(connection.dialect.name, table, summed, cap)


@cache
def _upsert_sums(dialect: str, table: sa.Table, summed: tuple[str, ...], cap: int | None) -> sa.Insert:
    insert = _upsert(dialect, table)
    added = {name: table.c[name] + insert.excluded[name] for name in summed}
    if cap is not None:
        least = sa.func.min if dialect == "sqlite" else sa.func.least
        added = {name: least(total, sa.literal_column(str(cap))) for name, total in added.items()}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=added)


def insert_columns(connection: sa.Connection, table: sa.Table, columns: Mapping[str, Sequence[Any]]) -> None:
    """Insert many rows, given by column, with none of SQLAlchemy's work per row and in one statement on PostgreSQL."""
    into = f"INSERT INTO {table.name} ({', '.join(map(connection.dialect.identifier_preparer.quote, columns))})"
    if connection.dialect.name == "sqlite":
        rows = list(zip(*columns.values(), strict=True))
        connection.exec_driver_sql(f"{into} VALUES ({', '.join('?' * len(columns))})", rows)
    else:
        arrays = ", ".join(f"%b::{table.c[name].type.compile(connection.dialect)}[]" for name in columns)
        connection.exec_driver_sql(f"{into} SELECT * FROM unnest({arrays})", tuple(map(list, columns.values())))


def advisory_lock(connection: sa.Connection, name: str) -> None:
    """Hold the lock `name` until the transaction ends. SQLite needs none: its writers already run one at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url)
        self._sqlite = self.engine.dialect.name == "sqlite"
        self.file = Path(str(self.engine.url.database)) if self._sqlite else None

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection outside any transaction: each statement sees the latest commit and blocks no writer."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (sa.exc.OperationalError, sa.exc.TimeoutError) as error:
            cause = getattr(error, "orig", None)
            code = getattr(cause, "sqlite_errorcode" if self._sqlite else "sqlstate", None)
            raise (StoreFull if code in (sqlite3.SQLITE_FULL, _POSTGRESQL_DISK_FULL) else StoreUnavailable) from error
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

    def yield_write_lock(self) -> None:
        """SQLite's write lock has no queue: chunks sent back to back would starve every other writer."""
        if self._sqlite:
            time.sleep(0.01)

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def free_bytes(self) -> int | None:
        """Room on the disk and in the file's unused pages. None for PostgreSQL, whose disk we cannot see."""
        if not self._sqlite:
            return None
        with self.read() as connection:
            query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
            unused = int(connection.exec_driver_sql(query).scalar_one())
        return shutil.disk_usage(str(self.engine.url.database)).free + unused

    def require_free(self, reserve_bytes: int) -> None:
        if (free_bytes := self.free_bytes()) is not None and free_bytes < reserve_bytes:
            raise StoreFull

    @contextmanager
    def migrating(self) -> Iterator[sa.Connection]:
        """The transaction in which the schema may change. It creates a SQLite file that is not there yet."""
        with self.explain_errors("open"):
            if self.file:
                self._prepare_file(self.file)
            with self.write() as connection:
                if not self._sqlite:
                    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                advisory_lock(connection, "migrate")
                yield connection

    def refuse_emptied_file(self) -> None:
        """Call it before connecting: SQLite takes a file of 0 bytes for a new database, and deletes its WAL."""
        # In this order, because a new database's file gets its first page before its WAL does.
        if self.file and _size(wal := Path(f"{self.file}-wal")) and _size(self.file) <= 1:
            raise StartupError(
                f"{self.file} is empty or missing, but {wal.name} beside it holds data; restore the database file, "
                "or delete both to begin a new installation."
            )

    @contextmanager
    def explain_errors(self, verb: str) -> Iterator[None]:
        """Turn a failure into one sentence for an operator, with its cause and without the password."""
        try:
            yield
        except (StoreUnavailable, sa.exc.DBAPIError, OSError) as error:
            cause = error.__cause__ if isinstance(error, StoreUnavailable) else error
            reason = str(getattr(cause, "orig", cause)).splitlines()[0]
            where = self.engine.url.set(query={}).render_as_string(hide_password=True)
            raise StartupError(f"Cannot {verb} the database at {where}: {reason}") from error

    def close(self) -> None:
        self.engine.dispose()

    def _prepare_file(self, path: Path) -> None:
        self.refuse_emptied_file()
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


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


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
        pragmas = {"synchronous": "FULL", "foreign_keys": "ON", "secure_delete": "ON", "journal_size_limit": 64 << 20}
        setup = [f"PRAGMA {name} = {value}" for name, value in pragmas.items()]
    elif url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        timeouts = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2}
        timeouts["tcp_user_timeout"] = 1000 * _IDLE_TIMEOUT_S
        query = {name: str(value) for name, value in timeouts.items()}
        url = url.set(drivername="postgresql+psycopg", query={**query, **url.query})
        arguments = {"autocommit": True}
        setup = [
            # A plan cached while the tables were tiny makes claims slow once they are not.
            "SET plan_cache_mode = force_custom_plan",
            # A frozen process must not keep its row locks for ever, between statements or in the middle of one.
            f"SET idle_in_transaction_session_timeout = '{_IDLE_TIMEOUT_S}s'",
            f"SET statement_timeout = '{LOCK_WAIT_S}s'",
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

    @sa.event.listens_for(engine, "handle_error")
    def leave_a_read_only_server(context: sa.engine.ExceptionContext) -> None:
        """After a failover the same name leads to the new primary, but only on a new connection."""
        if getattr(context.original_exception, "sqlstate", None) == _POSTGRESQL_READ_ONLY:
            context.is_disconnect = True

    return engine

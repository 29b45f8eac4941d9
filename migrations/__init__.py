"""Alembic migrations. They ship in the package, and every process runs them when it opens the store."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from slackwater.core.errors import StartupError

_RESTORE = "restore a whole backup, or name an empty database"
_LOCK_ATTEMPTS = 20
_DEADLOCK = "40P01"


class Schema(NamedTuple):
    found: str | None
    """The database's revision. None if it holds nothing of ours."""
    newest: str


def alembic_config(connection: sa.Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def inspect_schema(connection: sa.Connection, tables: Iterable[str]) -> Schema:
    """Raises `StartupError` for a database that no migration can make whole. `tables` are the newest schema's."""
    scripts = ScriptDirectory.from_config(alembic_config(connection))
    known = [script.revision for script in scripts.walk_revisions()]
    found = MigrationContext.configure(connection).get_current_revision()
    wanted, present = set(tables), set(sa.inspect(connection).get_table_names())
    if found is None and (strays := wanted & present):
        raise StartupError(f"The database has the table {min(strays)}, but no schema version; {_RESTORE}.")
    if found not in (None, *known):
        raise StartupError("The database was written by a newer Slackwater; upgrade this installation.")
    if found == known[0] and (missing := wanted - present):
        raise StartupError(f"The database lacks the table {min(missing)}; {_RESTORE}.")
    return Schema(found, known[0])


def upgrade(connection: sa.Connection, tables: Iterable[str]) -> Schema:
    """Bring the schema up to date inside the caller's transaction. Returns the schema as it was before."""
    before = inspect_schema(connection, tables)
    if before.found != before.newest:
        if before.found and connection.dialect.name == "postgresql":
            _lock_tables(connection, set(tables) & set(sa.inspect(connection).get_table_names()))
        command.upgrade(alembic_config(connection), "head")
        inspect_schema(connection, tables)
    return before


def _lock_tables(connection: sa.Connection, tables: Iterable[str]) -> None:
    """Lock all tables before any is changed, so that a deadlock with a running process can be retried."""
    names = ", ".join(map(connection.dialect.identifier_preparer.quote, sorted(tables)))
    for attempt in range(1, _LOCK_ATTEMPTS + 1):
        try:
            with connection.begin_nested():
                # Claims and results begin with these tables, in this order. Stopped here, they hold no other lock.
                connection.exec_driver_sql("LOCK TABLE models, batches IN EXCLUSIVE MODE")
                connection.exec_driver_sql(f"LOCK TABLE {names} IN ACCESS EXCLUSIVE MODE")
            return
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "sqlstate", None) != _DEADLOCK or attempt == _LOCK_ATTEMPTS:
                raise

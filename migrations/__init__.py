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
        command.upgrade(alembic_config(connection), "head")
        inspect_schema(connection, tables)
    return before

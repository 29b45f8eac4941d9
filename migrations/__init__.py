"""Alembic migrations. They ship in the package, and every process runs them when it opens the store."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from slackwater.core.errors import StartupError


def alembic_config(connection: sa.Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: sa.Connection) -> None:
    """Bring the schema up to date inside the caller's transaction."""
    try:
        command.upgrade(alembic_config(connection), "head")
    except CommandError as error:
        raise StartupError("The database was written by a newer Slackwater; upgrade this installation.") from error

"""Alembic runs this file. The connection, already in a transaction, comes from `alembic_config`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()

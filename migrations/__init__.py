"""Alembic migrations, shipped in the package so that any installation can upgrade its store."""

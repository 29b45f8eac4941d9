"""Statements about many rows at once. The keys travel in one parameter, because hundreds of parameters are slow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles


class InIds(sa.FunctionElement[bool]):
    """`column IN ids`. Execute it with the parameters from `pack_ids`."""

    inherit_cache = True

    def __init__(self, column: sa.ColumnElement[int]) -> None:
        super().__init__(column, sa.bindparam("ids", type_=sa.Text))


def pack_ids(ids: Iterable[int]) -> dict[str, str]:
    return {"ids": ",".join(map(str, ids))}


@compiles(InIds, "sqlite")
def _sqlite_in_ids(element: InIds, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each('[' || {ids} || ']'))"


@compiles(InIds, "postgresql")
def _postgresql_in_ids(element: InIds, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY(CAST(string_to_array({ids}, ',') AS bigint[]))"


class InKeys(sa.FunctionElement[bool]):
    """`(columns) IN keys`, as one index probe for each key. Execute it with the parameters from `pack_keys`.

    On PostgreSQL it passes over a row that another transaction changes meanwhile, so first lock the rows' batches,
    or the ranges of ready items.
    """

    inherit_cache = True

    def __init__(self, *columns: sa.ColumnElement[int]) -> None:
        super().__init__(*columns, sa.bindparam("keys", type_=sa.Text))


def pack_keys(keys: Iterable[tuple[int, ...]]) -> dict[str, str]:
    return {"keys": msgspec.json.encode(list(keys)).decode()}


@compiles(InKeys, "sqlite")
def _sqlite_in_keys(element: InKeys, compiler: Any, **options: Any) -> str:
    *columns, keys = (compiler.process(clause, **options) for clause in element.clauses)
    # Without the casts, SQLite uses only the first column of the index.
    parts = ", ".join(f"CAST(json_extract(value, '$[{index}]') AS INTEGER)" for index in range(len(columns)))
    return f"({', '.join(columns)}) IN (SELECT {parts} FROM json_each({keys}))"


@compiles(InKeys, "postgresql")
def _postgresql_in_keys(element: InKeys, compiler: Any, **options: Any) -> str:
    # As a join, the planner would often rather scan the whole table. It cannot rearrange a scalar subquery.
    *columns, keys = element.clauses
    table = columns[0].table.name
    same = " AND ".join(f'found."{column.key}" = (each_key -> {index})::bigint' for index, column in enumerate(columns))
    each_key = f"jsonb_array_elements(CAST({compiler.process(keys, **options)} AS jsonb)) AS each_key"
    return f"{table}.ctid = ANY(ARRAY(SELECT (SELECT ctid FROM {table} AS found WHERE {same}) FROM {each_key}))"


def update_columns(
    connection: sa.Connection, table: sa.Table, ids: Sequence[int], columns: Mapping[str, Sequence[Any]]
) -> None:
    """Give each of the rows `ids`, which the caller has locked, its own values."""
    if not ids:
        return
    names = [connection.dialect.identifier_preparer.quote(name) for name in columns]
    if connection.dialect.name == "sqlite":
        update = f"UPDATE {table.name} SET {', '.join(f'{name} = ?' for name in names)} WHERE id = ?"
        connection.exec_driver_sql(update, list(zip(*columns.values(), ids, strict=True)))
    else:
        types = [table.c[name].type.compile(connection.dialect) for name in columns]
        arrays = ", ".join(f"%b::{kind}[]" for kind in ("bigint", *types))
        update = (
            f"UPDATE {table.name} SET {', '.join(f'{name} = given.{name}' for name in names)}"
            f" FROM unnest({arrays}) AS given (id, {', '.join(names)})"
            # The second condition bounds the join, whatever the planner believes about the table's size.
            f" WHERE {table.name}.id = given.id AND {table.name}.id = ANY(%s::bigint[])"
        )
        listed = f"{{{','.join(map(str, ids))}}}"
        connection.exec_driver_sql(update, (list(ids), *map(list, columns.values()), listed))

"""Several files read as one table."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from slackwater.cli.bulk.tables import ReadOptions, Rows, Table, open_table
from slackwater.client.jobs.cells import unique
from slackwater.client.jobs.columns import folded, position
from slackwater.core.errors import SlackwaterError

_ADVICE = " If those are not the header, give --header-row or --separator."


def open_dataset(folder: Path, names: Sequence[str], wanted: Sequence[str], read_options: ReadOptions) -> Table:
    """Columns are matched by name, and a file that lacks one has empty cells there, unless it is `wanted`.

    A folder named like `year=2026`, as Hive, Spark and Arrow write them, gives its files a text column.
    """
    parts = [_with_partitions(folder, name, wanted, read_options) for name in names]
    if len(parts) == 1:
        return parts[0]
    keys = [unique([folded(column) for column in part.columns]) for part in parts]
    columns: dict[str, str] = {}
    for part, own in zip(parts, keys, strict=True):
        columns |= {key: name for key, name in zip(own, part.columns, strict=True) if key not in columns}
    notices: dict[str, str] = {}

    def rows() -> Rows:
        for name, part, own in zip(names, parts, keys, strict=True):
            places = [own.index(key) if key in own else None for key in columns]
            alike = own == list(columns)
            try:
                for number, cells in part.rows():
                    yield number, cells if alike else [None if at is None else cells[at] for at in places]
            except SlackwaterError as error:
                raise SlackwaterError(f"In {name}: {error}") from None
            for topic, notice in part.notices.items():
                notices.setdefault(topic, f"In {name}: {notice}")

    schema = None
    if parts[0].kind == "parquet":
        import pyarrow as pa

        renamed = [
            pa.schema(
                field.with_name(columns[key]).with_nullable(True)
                for key, field in zip(own, part.arrow_schema, strict=True)
            )
            for part, own in zip(parts, keys, strict=True)
        ]
        try:
            schema = pa.unify_schemas(renamed, promote_options="permissive")
        except pa.ArrowException as error:
            raise SlackwaterError(f"The files' columns have different types ({error}); run them apart.") from None
    return Table(parts[0].kind, list(columns.values()), rows, schema, notices, parts[0].has_bom)


def open_file(folder: Path, name: str, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    """The file's own columns, without those of its folders."""
    given = set(map(folded, _partitions(name)))
    return open_table(folder / name, [each for each in wanted if folded(each) not in given], read_options)


def _partitions(name: str) -> dict[str, str | None]:
    pairs = (map(unquote, part.split("=", 1)) for part in name.split("/")[:-1] if "=" in part)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _with_partitions(folder: Path, name: str, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    table = open_file(folder, name, wanted, read_options)
    added = {key: value for key, value in _partitions(name).items() if folded(key) not in map(folded, table.columns)}
    columns, values, schema = [*table.columns, *added], list(added.values()), table.arrow_schema
    try:
        for column in wanted:
            position(column, columns, _ADVICE * (table.kind in ("csv", "xlsx")))
    except SlackwaterError as error:
        raise SlackwaterError(f"In {name}: {error}") from None
    if not added:
        return table
    if schema is not None:
        import pyarrow as pa

        schema = pa.schema([*schema, *(pa.field(key, pa.string()) for key in added)])

    def rows() -> Rows:
        return ((number, cells + values) for number, cells in table.rows())

    return Table(table.kind, columns, rows, schema, table.notices, table.has_bom)

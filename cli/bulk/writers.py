"""Writes the rows with their answers. A file appears whole, or not at all."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from itertools import islice
from pathlib import Path
from typing import Any

from slackwater.cli.bulk.tables import Table, kind_of, require_parquet
from slackwater.client.jobs import Column
from slackwater.client.jobs.cells import Formatted, text_of, unique
from slackwater.core.errors import SlackwaterError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# A spreadsheet that expects another separator would start a new cell at these places.
_INNER_FORMULA = re.compile("(?<=[;\t\n])(?==)")
_SHEET_ROWS, _CELL_CHARACTERS = 1_048_575, 32_767
_GROUP_ROWS = 2000


def check_output(out: Path, added: Sequence[Column]) -> None:
    if out.suffix.lower() == ".json":
        raise SlackwaterError(f"The output has one object on each line; name it {out.stem}.jsonl.")
    if kind_of(out) in ("csv", "xlsx") and any(column.type == "vector" for column in added):
        raise SlackwaterError(f"Vectors do not fit in {out.suffix}; write to {out.stem}.parquet instead.")
    if kind_of(out) == "parquet":
        require_parquet()


def check_row(count: int, number: int, columns: Sequence[str], cells: Sequence[Any]) -> None:
    """Check that a row fits in a workbook. `count` is the number of rows before it."""
    fix = "write to .csv or .parquet"
    if count == _SHEET_ROWS:
        raise SlackwaterError(f"The input is past a workbook's limit of {_SHEET_ROWS:,} rows; {fix}.")
    for column, cell in zip(columns, cells, strict=True):
        if (length := len(text_of(cell))) > _CELL_CHARACTERS:
            cause = f"Row {number:,} has {length:,} characters in its column {column!r}"
            raise SlackwaterError(f"{cause}, and a workbook's cell holds {_CELL_CHARACTERS:,}; {fix}.")


def write(out: Path, table: Table, added: Sequence[Column], answers: Iterable[list[Any]]) -> None:
    names = unique([column.name for column in added], table.columns)
    added = [column._replace(name=name) for column, name in zip(added, names, strict=True)]
    rows = (cells + more for (_, cells), more in zip(table.rows(), answers, strict=True))
    unfinished = out.with_name(f".{os.getpid()}.{out.name}")
    try:
        {"csv": _csv, "xlsx": _xlsx, "parquet": _parquet, "jsonl": _jsonl}[kind_of(out)](unfinished, table, added, rows)
        unfinished.replace(out)
    finally:
        unfinished.unlink(missing_ok=True)


def _csv(path: Path, table: Table, added: Sequence[Column], rows: Iterator[list[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Cells from a CSV input stay as they were."""

    def safe(cell: Any) -> str:
        runs = isinstance(cell, str) and (cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith("="))
        return "'" * runs + _INNER_FORMULA.sub("'", text_of(cell))

    kept = len(table.columns) if table.kind == "csv" else 0
    with path.open("w", encoding="utf-8-sig" if table.has_bom else "utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        for some in ([[*table.columns, *(column.name for column in added)]], rows):
            writer.writerows(row[:kept] + [safe(cell) for cell in row[kept:]] for row in some)


def _xlsx(path: Path, table: Table, added: Sequence[Column], rows: Iterator[list[Any]]) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    book = Workbook(path, {"constant_memory": True, "use_zip64": True})
    sheet, formats = book.add_worksheet(), {}
    sheet.freeze_panes(1, 0)
    for some, first in (([[*table.columns, *(column.name for column in added)]], 0), (rows, 1)):
        for y, row in enumerate(some, first):
            for x, cell in enumerate(row):
                if isinstance(cell, date | time) and not getattr(cell, "tzinfo", None):
                    cell = Formatted(
                        cell,
                        "hh:mm:ss" if isinstance(cell, time) else "yyyy-mm-dd" + " hh:mm:ss" * (type(cell) is not date),
                    )
                if isinstance(cell, Formatted):
                    if cell.format not in formats:
                        formats[cell.format] = book.add_format({"num_format": cell.format})
                    sheet.write(y, x, cell.value, formats[cell.format])
                elif isinstance(cell, int | float) and abs(cell) < 1e15:  # A workbook keeps 15 digits.
                    sheet.write(y, x, cell)
                elif text := text_of(cell):
                    _write_text(sheet, y, x, text[:_CELL_CHARACTERS])
    try:
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None


def _write_text(sheet: Any, y: int, x: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):  # The library would take it for its own markup.
        sheet.write_rich_string(y, x, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(y, x, text)


def _parquet(path: Path, table: Table, added: Sequence[Column], rows: Iterator[list[Any]]) -> None:
    """Columns from Parquet keep their types. Those of other files are text."""
    import pyarrow as pa
    from pyarrow import parquet

    types = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_(), "vector": pa.list_(pa.float32())}
    given = list(table.arrow_schema or (pa.field(name, pa.string()) for name in unique(table.columns)))
    schema = pa.schema(given + [pa.field(each.name, types.get(each.type, pa.string())) for each in added])

    def array(cells: Sequence[Any], kind: Any) -> Any:
        if kind == types["vector"]:
            cells = [None if cell is None else list(cell) for cell in cells]
        return pa.array(
            [None if cell is None else text_of(cell) for cell in cells] if kind == pa.string() else cells, kind
        )

    with parquet.ParquetWriter(path, schema) as writer:
        while some := list(islice(rows, _GROUP_ROWS)):
            writer.write_batch(pa.record_batch(list(map(array, zip(*some, strict=True), schema.types)), schema=schema))


def _jsonl(path: Path, table: Table, added: Sequence[Column], rows: Iterator[list[Any]]) -> None:
    def plain(cell: Any) -> Any:
        return cell.tolist() if hasattr(cell, "tolist") else text_of(cell)

    names = [*unique(table.columns), *(column.name for column in added)]
    if table.kind == "jsonl":
        names[: len(table.columns)] = table.columns
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            cells = (text_of(cell) if isinstance(cell, Formatted) else cell for cell in row)
            print(json.dumps(dict(zip(names, cells, strict=True)), ensure_ascii=False, default=plain), file=file)

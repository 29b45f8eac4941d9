"""Writes the rows with their answers. A file appears whole, or not at all."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from slackwater.cli.bulk.cells import Formatted, text_of, unique
from slackwater.cli.bulk.tables import Table, kind_of
from slackwater.core.errors import SlackwaterError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# A spreadsheet that expects another separator would start a new cell at these places.
_INNER_FORMULA = re.compile("(?<=[;\t\n])(?==)")
_SHEET_ROWS, _CELL_CHARACTERS = 1_048_575, 32_767
_GROUP_ROWS = 2000


class Column(NamedTuple):
    name: str
    type: str = "string"
    """string, integer, number, boolean, vector, or json for anything else."""


def check_output(out: Path, source: Path, added: Sequence[Column]) -> None:
    if kind_of(out) in ("csv", "xlsx") and any(column.type == "vector" for column in added):
        raise SlackwaterError(f"Vectors do not fit in {out.suffix}; write to {out.with_suffix('.parquet')} instead.")
    if out.exists() and out.samefile(source):
        raise SlackwaterError(f"{out} is the input; give -o another name.")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise SlackwaterError(f"Cannot write {out}; give -o a file in a folder that exists and is yours.")


def check_row(out: Path, count: int, number: int, cells: Sequence[Any]) -> None:
    """Check that a row fits in the output format. `count` is the number of rows before it."""
    if out.suffix.lower() == ".xlsx" and (
        count == _SHEET_ROWS or any(len(text_of(cell)) > _CELL_CHARACTERS for cell in cells)
    ):
        limits = f"{_SHEET_ROWS:,} rows and {_CELL_CHARACTERS:,} characters in a cell"
        raise SlackwaterError(f"Row {number:,} is past a workbook's limits of {limits}; write to .csv or .parquet.")


def write(out: Path, table: Table, added: Sequence[Column], answers: Iterable[list[Any]]) -> None:
    names = unique([column.name for column in added], table.columns)
    added = [column._replace(name=name) for column, name in zip(added, names, strict=True)]
    rows = (cells + more for (_, cells), more in zip(table.rows(), answers, strict=True))
    unfinished = out.with_name(f".{os.getpid()}.{out.name}")
    try:
        {"csv": _csv, "xlsx": _xlsx, "parquet": _parquet, "jsonl": _jsonl}[kind_of(out)](unfinished, table, added, rows)
        unfinished.replace(out)
    except OSError as error:
        raise SlackwaterError(f"Cannot write {out} ({error.strerror}). The answers are kept; try another -o.") from None
    finally:
        unfinished.unlink(missing_ok=True)


def _csv(path: Path, table: Table, added: Sequence[Column], rows: Iterator[list[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Cells from a CSV input stay as they were."""

    def safe(cell: Any) -> str:
        runs = isinstance(cell, str) and (cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith("="))
        return "'" * runs + _INNER_FORMULA.sub("'", text_of(cell))

    kept = len(table.columns) if table.kind == "csv" else 0
    with path.open("w", encoding="utf-8", newline="") as file:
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

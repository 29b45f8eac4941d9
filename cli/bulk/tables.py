"""Reads a file of rows, a few at a time, as people save them."""

import codecs
import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from slackwater.cli.bulk.header import header_ranks
from slackwater.client.jobs.cells import Formatted, text_of
from slackwater.core.errors import SlackwaterError

Rows = Iterator[tuple[int, list[Any]]]
"""Each row's cells, with its number from 1: the row that a spreadsheet shows, or the line of a JSONL file."""

KINDS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_SEPARATORS = ",;\t|"
_ESCAPED = re.compile("_x(00[01][0-9A-Fa-f])_")
_FENCE = "```"  # It ends a table that was copied from Markdown. The fence that begins it lies above the header.
_HEADER_WITHIN = 100
_MAX_CELL_CHARACTERS = 64 << 20
_MAX_COLUMNS = 16_384


@dataclass(frozen=True, slots=True)
class ReadOptions:
    encoding: str = "utf-8"
    separator: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    quotes: bool = True


@dataclass(frozen=True, slots=True)
class Table:
    kind: str
    columns: list[str]
    rows: Callable[[], Rows]
    """Reads the rows, leaving out blank ones."""
    arrow_schema: Any = None
    notices: dict[str, str] = field(default_factory=dict)
    """Notes for the user on how the file was read. Reading the rows may add more."""
    has_bom: bool = False
    """Whether the text began with a byte-order mark, without which Excel does not read UTF-8."""


def kind_of(path: Path) -> str:
    if (kind := KINDS.get(path.suffix.lower())) is None:
        raise SlackwaterError(f"{path.name} must be a .csv, .tsv, .xlsx, .parquet or .jsonl file; save it as one.")
    return kind


def require_parquet() -> None:
    if find_spec("pyarrow") is None:
        raise SlackwaterError("Parquet needs another package: pip install pyarrow")


def open_table(path: Path, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    """`wanted` are the columns that the user named, by which the header, the separator and the sheet are found."""
    return {"csv": _csv, "xlsx": _xlsx, "parquet": _parquet, "jsonl": _jsonl}[kind_of(path)](path, wanted, read_options)


@contextmanager
def _text(path: Path, read_options: ReadOptions) -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if read_options.encoding.lower() in ("utf-8", "utf8") else read_options.encoding
    try:
        file = path.open(encoding=encoding)
    except LookupError:
        raise SlackwaterError(f"--encoding {read_options.encoding} is unknown; try cp1252 or utf-16.") from None
    try:
        with file:
            yield file
    except UnicodeError:
        fix = "give its --encoding: Excel on Windows saves cp1252, and utf-16 for Unicode text"
        raise SlackwaterError(f"{path.name} is not {read_options.encoding} text; {fix}.") from None


def _csv(path: Path, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    def records(separator: str, **options: Any) -> Rows:
        with _text(path, read_options) as file:
            options["quoting"] = csv.QUOTE_MINIMAL if read_options.quotes else csv.QUOTE_NONE
            reader, line = csv.reader(file, delimiter=separator, **options), 1
            try:
                for record in reader:
                    yield line, record
                    line = reader.line_num + 1
            except csv.Error as error:
                fix = "close its quote, double any quote inside it, or give --separator or --no-quotes"
                raise SlackwaterError(
                    f"The row at line {line:,} of {path.name} cannot be read ({error}); {fix}."
                ) from None

    def rank(separator: str) -> tuple[Any, ...]:
        """Of separators that find the same header, the best leaves no row wider than it."""
        head = list(islice(records(separator, skipinitialspace=True), _HEADER_WITHIN + (read_options.header_row or 0)))
        best, number, header = _header(head, wanted, read_options, path.name)
        return (
            best,
            all(len(row) <= len(header) for at, row in head if at > number),
            -_SEPARATORS.find(separator),
            number,
        )

    given = {"tab": "\t", "\\t": "\t"}.get(read_options.separator or "", read_options.separator)
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise SlackwaterError("--separator must be one character, or the word tab.")
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    (*_, number), separator = max((rank(each), each) for each in given or _SEPARATORS)
    header = next(record for line, record in records(separator) if line == number)
    if "\0" in "".join(header):
        raise SlackwaterError(f"{path.name} has NUL characters in its header; try --encoding utf-16-le.")
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    table = _under_header("csv", path.name, number, lambda: records(separator, strict=True, skipinitialspace=spaced))
    with path.open("rb") as file:
        return replace(
            table, has_bom=file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        )


def _xlsx(path: Path, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about features that only matter when writing.
    with _explain_read_errors(path):
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)

    def records(sheet: Any) -> Rows:
        sheet.reset_dimensions()  # Some programs write wrong dimensions, and rows past them would be lost.
        with _explain_read_errors(path):
            for number, row in enumerate(sheet.iter_rows(), 1):
                yield number, [_cell(each) for each in row]

    sheets = [
        each for each in book.worksheets if (read_options.sheet or each.title).casefold() == each.title.casefold()
    ]
    if not sheets:
        raise SlackwaterError(
            f"{path.name} has no sheet {read_options.sheet!r}; give --sheet one of {', '.join(book.sheetnames)}."
        )
    heads = [(list(islice(records(sheet), _HEADER_WITHIN + (read_options.header_row or 0))), sheet) for sheet in sheets]
    heads = [(head, sheet) for head, sheet in heads if any(_has_text(row) for _, row in head)] or heads
    found = [(*_header(head, wanted, read_options, path.name), sheet) for head, sheet in heads]
    if len(fitting := [sheet.title for best, _, _, sheet in found if best[0]]) > 1:
        raise SlackwaterError(f"The sheets {', '.join(fitting)} all have those columns; choose one with --sheet.")
    _, number, _, sheet = max(found, key=lambda each: each[0])
    return _under_header("xlsx", path.name, number, lambda: records(sheet))


def _cell(cell: Any) -> Any:
    if isinstance(cell.value, str):  # openpyxl leaves control characters as the file spells them.
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), cell.value).replace("\r\n", "\n")
    if cell.value is None or isinstance(cell.value, bool) or cell.number_format == "General":
        return cell.value
    return Formatted(cell.value, cell.number_format)


def _parquet(path: Path, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    require_parquet()
    from pyarrow import parquet

    def rows() -> Rows:
        with (
            _explain_read_errors(path),
            closing(parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)) as file,
        ):
            batches = (
                zip(*(each.to_pylist() for each in batch.columns), strict=True) for batch in file.iter_batches(1000)
            )
            yield from enumerate((list(row) for batch in batches for row in batch), 1)

    with _explain_read_errors(path):
        schema = parquet.read_schema(path)
    return Table("parquet", schema.names, rows, schema)


def _jsonl(path: Path, wanted: Sequence[str], read_options: ReadOptions) -> Table:
    def lines() -> Iterator[tuple[int, Any]]:
        with _text(path, read_options) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        yield number, json.loads(line)
                    except (ValueError, RecursionError):
                        yield number, None

    def elements() -> Iterator[tuple[int, Any]]:
        import ijson

        with _text(path, read_options) as file:
            as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
            try:
                yield from enumerate(ijson.items(as_utf8, "item", use_float=True), 1)
            except ijson.JSONError as error:
                cause = str(error).partition("\n")[0]
                raise SlackwaterError(f"{path.name} is not one whole JSON array ({cause}); fix it.") from None

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, value in elements() if first == "[" else lines():
            try:
                json.dumps(value, ensure_ascii=False).encode()  # This fails on an escaped lone surrogate.
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, dict):
                which = "Element" if first == "[" else "Line"
                raise SlackwaterError(f"{which} {number:,} of {path.name} is not one whole JSON object; fix it.")
            yield number, value

    with _text(path, read_options) as file:
        first = next((block.lstrip()[0] for block in iter(lambda: file.read(4096), "") if block.strip()), "")
    if next(objects(), None) is None:
        raise SlackwaterError(f"{path.name} is empty.")
    columns = list({name: None for _, value in objects() for name in value})
    if not 0 < len(columns) <= _MAX_COLUMNS:
        raise SlackwaterError(f"{path.name} must have from 1 to {_MAX_COLUMNS:,} different keys, not {len(columns):,}.")
    return Table("jsonl", columns, lambda: ((at, [value.get(name) for name in columns]) for at, value in objects()))


def _header(
    head: Iterable[tuple[int, list[Any]]], wanted: Sequence[str], read_options: ReadOptions, name: str
) -> tuple[Any, int, list[Any]]:
    """Find the header row, and return its rank, its row number and its cells."""
    rows = [(at, row) for at, row in head if _has_text(row) and read_options.header_row in (None, at)]
    if not rows:
        raise SlackwaterError(
            f"Row {read_options.header_row} of {name} is empty; check --header-row."
            if read_options.header_row
            else f"{name} is empty."
        )
    ranks = header_ranks(((at, list(map(text_of, row))) for at, row in rows), wanted)
    return max((rank, at, row) for rank, (at, row) in zip(ranks, rows, strict=True))


def _under_header(kind: str, name: str, header_at: int, records: Callable[[], Rows]) -> Table:
    columns = [text_of(cell).strip() for cell in next(row for at, row in records() if at == header_at)]
    while not columns[-1]:
        columns.pop()
    notices = {"header": f"The header is row {header_at}. What is above it is left out."} if header_at > 1 else {}

    def rows() -> Rows:
        for at, (line, row) in enumerate(records(), 1):  # A quoted cell may span lines.
            if line > header_at and _has_text(row) and not (header_at > 1 and row == [_FENCE]):
                if _has_text(row[len(columns) :]):
                    fix = "name that column" + ", or put quotes around a cell that holds the separator" * (
                        kind == "csv"
                    )
                    raise SlackwaterError(f"Row {at:,} of {name} has a cell past the header's {len(columns)}; {fix}.")
                if kind == "csv" and len(row) < len(columns):
                    cause = "If a line break split a row there, put quotes around that cell."
                    notices.setdefault("short", f"Row {at:,} is the first with fewer cells than the header. {cause}")
                yield at, row[: len(columns)] + [None] * (len(columns) - len(row))

    return Table(kind, columns, rows, notices=notices)


def _has_text(cells: Sequence[Any]) -> bool:
    return any(text_of(cell).strip() for cell in cells)


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These libraries raise errors of many kinds.
        raise SlackwaterError(
            f"{path.name} cannot be read as {path.suffix} ({str(error)[:200]}); save it again."
        ) from None

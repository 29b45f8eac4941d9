import csv
import io
import json
from datetime import date, datetime

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from slackwater.cli.bulk.datasets import open_dataset
from slackwater.cli.bulk.tables import ReadOptions, open_table
from slackwater.cli.bulk.writers import write
from slackwater.client.jobs import Column
from slackwater.client.jobs.cells import Formatted, text_of
from slackwater.core.errors import SlackwaterError

ROWS = [["007", "Café; broken, again", 'He said "no".\nTwice.'], ["008", "=1+1", "01/02/2024"]]


def saved(header=("id", "subject", "body"), rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def read(path, content=None, wanted=("subject", "body"), **read_options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = open_dataset(path.parent, [path.name], wanted, ReadOptions(**read_options))
    return [list(map(text_of, row)) for _, row in table.rows()]


@pytest.mark.parametrize(
    ("content", "read_options"),
    [
        ("\ufeff" + saved(), {}),
        (saved(delimiter=";"), {}),
        (f"```csv\n{saved()}```\n", {}),
        ("sep=;\n" + saved(delimiter=";", quoting=csv.QUOTE_ALL), {}),
        (saved(delimiter="\t").replace("\n", "\r\n"), {}),
        ("Tickets, March\n\nbody\n" + saved(rows=[ROWS[0], [], ["", " ", ""], ROWS[1]]), {}),
        (saved(header=("ID", " Subject ", "BODY", ""), rows=[[*row, ""] for row in ROWS]), {}),
        (saved().encode("cp1252"), {"encoding": "cp1252"}),
        (saved(delimiter="\t").encode("utf-16"), {"encoding": "utf-16"}),
        (saved(delimiter="~"), {"separator": "~"}),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, content, read_options):
    assert read(tmp_path / "t.csv", content, **read_options) == ROWS


@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
def test_a_json_array_reads_as_its_lines_would(tmp_path, name):
    objects = [dict(zip(("id", "subject", "body"), row, strict=True)) for row in ROWS]
    assert read(tmp_path / name, "\ufeff\n" + json.dumps(objects, indent=1, ensure_ascii=False)) == ROWS


def test_one_column_may_hold_bare_commas(tmp_path):
    assert read(tmp_path / "t.csv", "body\nHello, you\n", ["body"]) == [["Hello, you"]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", saved().encode("cp1252"), "--encoding"),
        ("t.csv", saved().encode("utf-16"), "--encoding"),
        ("t.csv", saved(delimiter="~"), "--separator"),
        ("t.csv", saved(header=("id", "subjects", "body")), "did you mean 'subjects'"),
        ("t.csv", saved(header=("body", "subject", "body")), "both named"),
        ("t.csv", 'subject,body\na,"b\nc,d\n', "line 2"),
        ("t.csv", "subject,body\na,b,c\n", "Row 2"),
        ("t.csv", "subject,type,body text\nHi,a,b\nsubject,Body,c\n", "did you mean 'body text'"),
        ("t.csv", "\n", "empty"),
        ("t.xlsx", saved(), "cannot be read"),
        ("t.parquet", saved(), "cannot be read"),
        ("t.jsonl", '{"subject": 1}\n\n{"body"\n', "Line 3"),
        ("t.jsonl", " \n", "t.jsonl is empty"),
        ("t.jsonl", "[]", "t.jsonl is empty"),
        ("t.jsonl", '[{"subject": 1}, 2]', "Element 2"),
        ("t.jsonl", '[{"subject": 1},', "not one whole JSON array"),
        ("t.csv", 'subject,body\na,"b\nb"\nc,d,e\n', "Row 3"),
        ("t.xls", saved(), "save it"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, words):
    with pytest.raises(SlackwaterError, match=words):
        read(tmp_path / name, content)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.text(' a0,;|\t"\né', max_size=6), min_size=3, max_size=3), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_cells_survive_any_separator(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    assert read(path, saved(rows=rows, delimiter=separator)) == [row for row in rows if "".join(row).strip()]


@pytest.mark.parametrize(
    ("value", "shown", "text"),
    [
        (12345, "00000\\-0000", "00001-2345"),
        (7, '"T-"000', "T-007"),
        (12345, "000", "12345"),
        (12.5, "#,##0.00", "12.50"),
        (0.1234, "0%", "12.34%"),
        (1.239, "0.0", "1.239"),
        (-3, "$#,##0", "-3"),
    ],
)
def test_a_workbooks_number_reads_as_it_was_shown_but_loses_no_digit(value, shown, text):
    assert text_of(Formatted(value, shown)) == text


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("March")
    for row in (["Tickets"], [], ["id", "Subject", "Body", "share"], [7, date(2024, 2, 1), "<r>=1</r>", 0.125]):
        sheet.append(row)
    sheet["A4"].number_format, sheet["B4"].number_format, sheet["D4"].number_format = "000", "dd/mm/yyyy", "0.0%"
    book.save(path := tmp_path / "in.xlsx")
    return path


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "parquet", "jsonl"])
def test_cells_come_back_as_shown_and_an_answer_is_never_a_formula(workbook, ending):
    added = [Column("body"), Column("n", "integer")]
    write(
        out := workbook.with_name(f"out.{ending}"),
        open_table(workbook, ["body"], ReadOptions()),
        added,
        [["=HYPERLINK(1)", -5]],
    )
    formula = "'" * (ending in ("csv", "tsv")) + "=HYPERLINK(1)"
    assert read(out, wanted=["body_2"]) == [["007", "2024-02-01", "<r>=1</r>", "12.5%", formula, "-5"]]
    if ending == "xlsx":
        cells = openpyxl.load_workbook(out).active[2]
        assert (cells[1].number_format, cells[4].data_type) == ("dd/mm/yyyy", "s")


def test_two_sheets_that_fit_need_a_choice(workbook):
    book = openpyxl.load_workbook(workbook)
    book.copy_worksheet(book["March"])
    book.save(workbook)
    with pytest.raises(SlackwaterError, match="--sheet"):
        read(workbook)
    assert len(read(workbook, sheet="march")) == 1


def test_parquet_keeps_its_types(tmp_path):
    given = pa.table({"n": pa.array([1, None], pa.int8()), "at": [datetime(2024, 1, 2, 3), None], "tags": [["a"], []]})
    parquet.write_table(given, path := tmp_path / "in.parquet")
    write(
        out := tmp_path / "out.parquet", open_table(path, [], ReadOptions()), [Column("v", "vector")], [[[0.5]], [None]]
    )
    written = parquet.read_table(out)
    assert written.drop_columns("v").equals(parquet.read_table(path)) and written["v"].to_pylist() == [[0.5], None]

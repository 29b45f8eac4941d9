import json
from datetime import UTC, date, datetime
from enum import Enum
from typing import Literal

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel, Field, RootModel, computed_field, field_validator

from slackwater.client import ApiError, Client, SlackwaterError
from slackwater.client.frame_progress import FrameProgress
from slackwater.client.frames import run_frame
from slackwater.client.jobs.tasks import TRUNCATED
from tests.support.serving import slackwater

KINDS = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path, shared):
    """The scripted model answers with its prompt."""
    monkeypatch.setenv("SLACKWATER_DATA_DIR", str(tmp_path / "client"))
    monkeypatch.setenv("SLACKWATER_URL", shared.url)
    monkeypatch.setenv("SLACKWATER_API_KEY", shared.secret)
    monkeypatch.setattr("slackwater.client.jobs.runner._POLL_S", 0.02)
    shared.backend.seen.clear()


def column(frame, name):
    series = nw.from_native(frame)[name]
    return [None if gap else value for value, gap in zip(series.to_list(), series.is_null().to_list(), strict=True)]


def ran(site):
    """The prompts that the model has had since the last call."""
    prompts = sorted(site.backend.prompts)
    site.backend.seen.clear()
    return prompts


@KINDS
def test_answers_errors_and_cuts_come_beside_their_rows(make, capsys):
    frame = make({"Ticket Body": ["a", None, "!fail", "b c d e"], "error": [1, 2, 3, 4]})
    result = run_frame("m", frame, "Say {ticket_body}", max_tokens=3)
    assert type(result) is type(frame) and nw.from_native(frame).columns == ["Ticket Body", "error"]
    assert nw.from_native(result).columns == ["Ticket Body", "error", "answer", "cut", "error_2"]
    assert column(result, "answer") == ["Say a", None, None, "Say b c"]
    assert column(result, "cut") == [False, False, False, True] and column(result, "error") == [1, 2, 3, 4]
    assert [bool(error) for error in column(result, "error_2")] == [False, True, True, False]
    assert "2 of 4 rows answered, 0 reused, 2 failed.\n1 cut short" in capsys.readouterr().err


class Topic(Enum):
    BILLING = "billing"
    LOGIN = "login"


class Person(BaseModel):
    name: str
    born: date | None = None


class Ticket(BaseModel):
    topic: Topic
    level: Literal[1, 2]
    urgent: bool
    score: float
    due: date = Field(alias="dueDate")
    at: datetime
    tags: list[str] = []
    people: list[Person]
    extra: dict[str, int]

    @field_validator("score")
    @classmethod
    def _not_negative(cls, score):
        if score < 0:
            raise ValueError("it is negative")
        return score

    @computed_field
    @property
    def tag_count(self) -> int:
        return len(self.tags)


ANSWER = {"topic": "login", "level": 2, "urgent": True, "score": 1, "dueDate": "2025-02-03"}
ANSWER |= {
    "at": "2025-02-03T01:00:00+01:00",
    "tags": ["a"],
    "people": [{"name": "Al", "born": None}],
    "extra": {"k": 1},
}


def compact(value):
    """One token for the scripted model."""
    return json.dumps(value, separators=(",", ":"))


@KINDS
def test_a_pydantic_model_gives_typed_columns_whatever_fails(make, shared):
    bodies = [compact(ANSWER), compact(ANSWER | {"score": -1}), json.dumps(ANSWER)]
    result = run_frame("m", make({"body": bodies}), "{body}", schema=Ticket, max_tokens=2)
    expected = {"topic": "login", "level": 2, "urgent": True, "score": 1.0, "at": datetime(2025, 2, 3, tzinfo=UTC)}
    expected |= {"tags": ["a"], "people": [{"name": "Al", "born": None}], "extra": '{"k": 1}', "tag_count": 1}
    expected["due"] = pd.Timestamp(2025, 2, 3) if make is pd.DataFrame else date(2025, 2, 3)
    assert {name: column(result, name) for name in expected} == {
        name: [value, None, None] for name, value in expected.items()
    }
    types = nw.from_native(result).schema
    assert [types[name] for name in ("topic", "level", "urgent", "score")] == [
        nw.String,
        nw.Int64,
        nw.Boolean,
        nw.Float64,
    ]
    refused = "The answer is not a valid Ticket: score: Value error, it is negative"
    assert column(result, "error") == [None, refused, TRUNCATED] and column(result, "cut") == [False, False, True]
    sent = shared.backend.seen[0][0].schema
    sent = json.loads(sent) if isinstance(sent, str) else sent
    assert "tags" in sent["required"] and sent["$defs"]["Person"]["required"] == ["name", "born"]

    empty = run_frame("m", nw.from_native(make({"body": bodies}))[:0].to_native(), "{body}", schema=Ticket)
    assert len(empty) == 0 and nw.from_native(empty).columns == list(types)
    assert make is pd.DataFrame or nw.from_native(empty).schema == types


class Node(BaseModel):
    name: str
    children: list["Node"]


@pytest.mark.parametrize(
    ("schema", "answer", "expected"),
    [
        ({"enum": ["a", "b"]}, "b", {"answer": "b"}),
        (RootModel[list[int]], [1, 2], {"answer": [1, 2]}),
        (
            Node,
            {"name": "a", "children": [{"name": "b", "children": []}]},
            {"children": [{"name": "b", "children": "[]"}]},
        ),
        (
            {"properties": {"a": {"type": ["string", "integer"]}, "b": {"enum": [1, 2.5]}}},
            {"a": "x", "b": 1},
            {"a": '"x"', "b": 1.0},
        ),
        ({"properties": {"a": {"type": "string", "format": "date"}}}, {"a": "2025-02-30"}, {"a": None}),
        ({"properties": {"a": {"type": "array", "items": {"type": "integer"}}}}, {"a": [2**63]}, {"a": None}),
    ],
)
def test_other_schemas(schema, answer, expected):
    (row,) = run_frame("m", pl.DataFrame({"body": [compact(answer)]}), "{body}", schema=schema).to_dicts()
    assert {name: row[name] for name in expected} == expected
    assert (row["error"] is not None) == (None in expected.values())


def test_a_pandas_index_and_the_columns_types_are_kept():
    index = pd.MultiIndex.from_tuples([("z", 1), ("a", 1), ("z", 1)], names=["shop", "day"])
    frame = pd.DataFrame({0: ["c", "a", "b"], "kind": pd.Categorical(["x", "y", "x"]), "any": [1, "a", None]}, index)
    result = run_frame("m", frame, "{0} {kind}")
    pd.testing.assert_frame_equal(result[frame.columns.tolist()], frame)
    assert result["answer"].tolist() == ["c x", "a y", "b x"]
    assert run_frame("m", pd.Series(["q"], index=[9]), "{text}")["answer"].to_dict() == {9: "q"}


def test_equal_cells_are_one_request_in_every_library_and_in_a_file(shared, tmp_path):
    (file := tmp_path / "in.csv").write_text("id,day,share,note\n17,2025-02-03,0.1,café\n,,,b\n", encoding="utf-8")
    prompt, expected = "{id}|{day}|{share}|{note}", ["17|2025-02-03|0.1|café", "|||b"]
    variables = {"SLACKWATER_URL": shared.url, "SLACKWATER_API_KEY": shared.secret}
    done = slackwater(
        "run",
        file,
        "-o",
        tmp_path / "out.csv",
        "--prompt",
        prompt,
        "--model",
        "m",
        **variables,
        SLACKWATER_DATA_DIR=tmp_path / "client",
    )
    assert done.returncode == 0 and ran(shared) == expected, done.stderr
    polars = pl.read_csv(file, try_parse_dates=True, schema_overrides={"share": pl.Float32})
    frames = [
        pd.read_csv(file, parse_dates=["day"], dtype={"share": "float32"}),
        polars,
        polars.lazy(),
        polars.to_arrow(),
    ]
    frames += [pd.read_csv(file, dtype_backend=backend) for backend in ("pyarrow", "numpy_nullable")]
    frames += [pd.read_csv(file, dtype={"share": kind}) for kind in ("Float32", "float32[pyarrow]")]
    frames += [polars.with_columns(pl.col("note").str.normalize("NFD"))]
    frames += [polars.with_columns(pl.col("share").fill_null(float("nan")))]
    assert [column(run_frame("m", frame, prompt), "answer") for frame in frames] == [expected] * len(frames)
    assert ran(shared) == []


def test_only_what_changed_or_was_cut_runs_again(shared, capsys):
    frame = pd.DataFrame({"body": ["a", "b", "c c c"]})
    run_frame("m", frame, "{body}", max_tokens=np.int64(2), priority=np.int64(1))
    assert ran(shared) == ["a", "b", "c c c"]
    edited = pd.DataFrame({"body": ["c c c", "new", "a"]})
    assert run_frame("m", edited, "{body}", max_tokens=2)["answer"].tolist() == ["c c", "new", "a"]
    assert ran(shared) == ["new"] and "2 reused" in capsys.readouterr().err
    assert not run_frame("m", edited, "{body}", max_tokens=9)["cut"].any() and ran(shared) == ["c c c"]
    capsys.readouterr()
    run_frame("m", edited, "{body}", max_tokens=9)
    assert ran(shared) == [] and "3 reused" in capsys.readouterr().err
    run_frame("m", edited, "{body}", max_tokens=9, fresh=True)
    assert ran(shared) == ["a", "c c c", "new"] and "0 reused" in capsys.readouterr().err
    run_frame("m", edited, "{body}", max_tokens=9, progress=False)
    assert not capsys.readouterr().err


def test_an_interrupted_call_resumes_and_repeats_no_row(site, monkeypatch, capsys):
    backend, frame = site.worker(), pl.DataFrame({"body": ["a", "!block", "c"]})

    def interrupt(shown, progress, update=FrameProgress.update):
        update(shown, progress)
        if progress.ended == 2:
            raise KeyboardInterrupt

    with Client(site.url, site.secret) as client:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(FrameProgress, "update", interrupt)
            run_frame("m", frame, "{body}", client=client)
        assert "Stopped with 2 of 3 rows done" in capsys.readouterr().err
        backend.release()
        assert run_frame("m", frame, "{body}", client=client)["answer"].to_list() == ["a", "!block", "c"]
    assert sorted(backend.prompts) == ["!block", "a", "c"]


@KINDS
def test_vectors(make, shared):
    if "e" not in [model.name for model in shared.store.catalogue.models()]:
        shared.worker(name="encoder", model="e", task="embed")
    result = run_frame("e", make({"body": ["abc", ""]}), embed="body")
    assert column(result, "embedding") == [[3.0, 0.5], None] and column(result, "error")[1]


@pytest.mark.parametrize(
    ("frame", "arguments", "message"),
    [
        (pd.DataFrame({"body": ["a"]}), {"prompt": "{bdy}"}, "did you mean 'body'"),
        (pd.DataFrame({"body": ["a"]}), {"prompt": "Classify."}, "names no column"),
        (pd.DataFrame({"body": ["a"]}), {}, "Say what to do"),
        (pd.DataFrame({"body": ["a"]}), {"embed": "body", "system": "x"}, "`system` does not go with `embed`"),
        (pd.DataFrame({"body": ["a"]}), {"prompt": "{body}", "schema": "topic.json"}, "pydantic model"),
        (pd.DataFrame({"body": ["a"]}), {"prompt": "{body}", "max_tokens": 0}, "max_tokens"),
        (pd.DataFrame({"body": ["a", "\ud800"]}, dtype=object), {"prompt": "{body}"}, "Row 1 .* not valid text"),
        (pd.DataFrame({"body": ["a"]}), {"prompt": "{body}", "schema": {"properties": ["a"]}}, "JSON schema"),
        (pd.DataFrame({"body": ["a"]}), {"prompt": "{body}", "priority": "high"}, "`priority` must be a whole"),
        (pd.DataFrame(), {"prompt": "{body}"}, "no columns"),
        (pd.DataFrame({"id;body": ["1;a"]}), {"prompt": "{subject}"}, "separator"),
        ([{"body": "a"}], {"prompt": "{body}"}, "not a list"),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(shared, frame, arguments, message):
    before = len(shared.batches())
    with pytest.raises(SlackwaterError, match=message):
        run_frame("m", frame, **arguments)
    assert len(shared.batches()) == before


def test_an_unknown_model_is_named():
    with pytest.raises(ApiError, match="missing"):
        run_frame("missing", pd.DataFrame({"body": ["a"]}), "{body}")

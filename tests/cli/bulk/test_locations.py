"""Folders, globs and buckets as the input and the output of `slackwater run`."""

import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pytest
import s3fs
from pyarrow import parquet

from slackwater.cli.bulk import locations
from slackwater.core.errors import SlackwaterError
from tests.cli.bulk.test_command import cli  # noqa: F401
from tests.support.s3 import s3_server


@pytest.fixture
def run(request, site):
    invoke, backend = request.getfixturevalue("cli"), site.worker()

    def run(*arguments, prompt="{body}"):
        return invoke("run", *arguments, "--prompt", prompt, "--model", "m")

    run.backend = backend
    return run


@pytest.fixture(scope="module")
def s3():
    with s3_server() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def as_parquet(**columns):
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("inputs", [["in"], ["in/*.csv*"], ["in/a.csv", "in/b.csv.gz"]])
def test_files_are_one_table_whose_columns_are_matched_by_name(run, inputs):
    second = gzip.compress(b"Title\nBody;note;id\ntwo;x;2\n")
    save({"in/b.csv.gz": second, "in/a.csv": "id,body\n1,one\n", "in/_SUCCESS": "", "in/.a.csv": "", "in/a.md": ""})
    run(*inputs, "-o", "out.csv")
    assert Path("out.csv").read_text() == "id,body,note,answer,error\n1,one,,one,\n2,two,x,two,\n"


def test_an_output_folder_or_pattern_gets_a_file_for_each_input_file(run):
    save({"in/a.csv": "body\none\n", "in/[x]/b.csv": "body\ntwo\nthree\n"})
    run("in", "-o", "out/")
    assert Path("out/[x]/b.csv").read_text() == "body,answer,error\ntwo,two,\nthree,three,\n"
    run("in", "-o", "lines/*.jsonl")
    assert json.loads(Path("lines/a.jsonl").read_text())["answer"] == "one" and len(run.backend.seen) == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["in", "-o", "in/out.csv"], "among its files"),
        (["in", "-o", "in/"], "among its files"),
        (["in/*.csv", "-o", "in/out.csv"], "among its files"),
        (["in/*", "-o", "in/answers/"], "among its files"),
        (["in/*.tsv", "-o", "out.csv"], "There is no .csv"),
        (["in", "other.jsonl", "-o", "out.csv"], "mixes csv and jsonl"),
        (["in/a.csv", "in/a.csv", "-o", "out.csv"], "each file once"),
        (["in", "-o", "out.csv"], "In b.csv: No column is named 'body'"),
        (["in/a.csv", "-o", "out.json"], "out.jsonl"),
        (["nosuch://user:secret@host/a.csv", "-o", "out.csv"], "Cannot open nosuch://host/a.csv"),
    ],
)
def test_a_mistake_in_a_location_is_named_before_anything_runs(run, arguments, words):
    save({"in/a.csv": "body\none\n", "in/b.csv": "text\ntwo\n", "other.jsonl": "{}"})
    with pytest.raises(SlackwaterError, match=words):
        run(*arguments)
    assert not run.backend.seen


def test_a_partitioned_data_set_goes_from_bucket_to_bucket_and_a_new_file_runs_alone(run, s3):
    s3.pipe("data/in/year=2025/0.parquet", as_parquet(n=pa.array([1], pa.int8()), body=["one"]))
    run("s3://data/in", "-o", "s3://data/all.parquet", prompt="{year} {body}")
    s3.pipe("data/in/year=2026/0.parquet", as_parquet(body=["two"], n=[2]))
    said = run("s3://data/in/*/*.parquet", "-o", "s3://data/all.parquet", prompt="{year} {body}")
    assert run.backend.prompts == ["2025 one", "2026 two"] and "s3://data/all.parquet exists" in said
    assert parquet.read_table(io.BytesIO(s3.cat("data/all.parquet"))).to_pylist() == [
        {"n": 1, "body": "one", "year": "2025", "answer": "2025 one", "error": None},
        {"n": 2, "body": "two", "year": "2026", "answer": "2026 two", "error": None},
    ]
    run("s3://data/in/", "-o", "s3://data/out/", prompt="{year} {body}")
    mirrored = parquet.read_table(io.BytesIO(s3.cat("data/out/year=2026/0.parquet")))
    assert mirrored.to_pylist() == [{"body": "two", "n": 2, "answer": "2026 two", "error": None}]


def test_a_missing_object_or_bucket_is_named_before_anything_runs(run, s3):
    save({"in.csv": "body\none\n"})
    with pytest.raises(SlackwaterError, match=r"There is no file s3://data/none\.csv"):
        run("s3://data/none.csv", "-o", "out.csv")
    with pytest.raises(SlackwaterError, match="no bucket absent"):
        run("in.csv", "-o", "s3://absent/out.csv")
    assert not run.backend.seen


def test_an_upload_that_fails_leaves_the_earlier_object(run, s3, monkeypatch):
    def copy_then_fail(source, target, length):
        target.write(source.read())
        if isinstance(target, s3fs.S3File):
            raise ConnectionResetError

    s3.pipe("data/kept.csv", b"earlier")
    save({"in.csv": "body\none\n"})
    with monkeypatch.context() as patch, pytest.raises(SlackwaterError, match="The answers are kept"):
        patch.setattr(locations.shutil, "copyfileobj", copy_then_fail)
        run("in.csv", "-o", "s3://data/kept.csv")
    assert s3.cat("data/kept.csv") == b"earlier"
    run("in.csv", "-o", "s3://data/kept.csv")
    assert b"one,one" in s3.cat("data/kept.csv") and len(run.backend.seen) == 1


def test_a_link_is_read_by_its_own_name_and_an_output_does_not_replace_what_a_link_leads_to(run):
    save({"blobs/3fa9": "body\none\n", "blobs/77c1": "kept"})  # as in a Hugging Face cache, or under DVC
    Path("in.csv").symlink_to("blobs/3fa9")
    Path("out.csv").symlink_to("blobs/77c1")
    run("in.csv", "-o", "out.csv")
    assert Path("out.csv").read_text() == "body,answer,error\none,one,\n" and Path("blobs/77c1").read_text() == "kept"


@pytest.mark.parametrize("link", [Path.hardlink_to, Path.symlink_to])
def test_the_input_is_not_the_output_under_another_name(run, link):
    save({"tickets.csv": "body\none\n"})
    Path("in").mkdir()
    link(Path("in/a.csv"), Path("tickets.csv").resolve())
    with pytest.raises(SlackwaterError, match="is the input"):
        run("in", "-o", "tickets.csv")


def test_any_file_of_a_folder_that_will_be_replaced_is_announced(run):
    save({"in/a.csv": "body\none\n", "in/b.csv": "body\ntwo\n", "out/b.csv": "earlier"})
    assert "will be replaced" in run("in", "-o", "out/")

"""`slackwater run`, `batches` and `status`, against a real gateway."""

import csv
import json
import signal
import subprocess
from pathlib import Path

import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from slackwater.app.routes import batches as batch_routes
from slackwater.cli.main import app
from slackwater.client.jobs import runner
from slackwater.client.jobs.job import Job
from slackwater.core.errors import SlackwaterError
from slackwater.store.queue import batches as stored_batches
from tests.support.services import free_port, wait_for
from tests.support.serving import SLACKWATER, environment

JOB = ["run", "in.csv", "-o", "out.csv", "--prompt", "{body}", "--model", "m"]


@pytest.fixture
def cli(site, tmp_path, monkeypatch):
    site.variables = {
        "SLACKWATER_URL": site.url,
        "SLACKWATER_API_KEY": site.admin_key,
        "SLACKWATER_DATA_DIR": str(tmp_path / "mine"),
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "_POLL_S", 0.05)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def invoke(*arguments, status=0):
        done = CliRunner().invoke(app, list(map(str, arguments)), env=site.variables, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    return invoke


def tickets(*bodies):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "Body"], *([f"{number:03}", body] for number, body in enumerate(bodies))])


def written():
    with Path("out.csv").open(newline="") as file:
        return list(csv.reader(file))


def test_rows_keep_their_order_and_only_failed_ones_run_again(site, cli):
    backend = site.worker(token_s=0.002)
    site.admin.put("/admin/models/m/prices", json={"input": 1e3, "cached_input": 1e3, "output": 1e3}).raise_for_status()
    tickets(slow := "slow " * 30 + "one", "!fail", "=2+2", "")
    said = cli(*JOB, "--batch-rows", 2, status=3)
    assert [row[:3] for row in written()] == [
        ["id", "Body", "answer"],
        ["000", slow, slow],
        ["001", "!fail", ""],
        ["002", "=2+2", "'=2+2"],
        ["003", "", ""],
    ]
    assert [bool(row[3]) for row in written()[1:]] == [False, True, False, True]
    assert "2 answered, 2 failed" in said and "32 answer tokens" in said and "$0.032" in said

    backend.seen.clear()
    backend.reply = lambda _: "mended"
    cli(*JOB, status=3)
    assert not backend.seen
    cli(*JOB, "--retry-failed", status=3)
    assert backend.prompts == ["!fail"] and written()[2][2:] == ["mended", ""]


def test_a_schemas_fields_become_typed_columns_and_texts_become_vectors(site, cli):
    site.worker(), site.worker(name="e", model="e", task="embed")
    wait_for(lambda: len(site.store.workers.live()) == 2)
    tickets('{"id": "x", "n": -2, "tags": ["a"]}', '{"n": "two"}')
    Path("s.json").write_text(
        json.dumps({"properties": {"id": {"type": "string"}, "n": {"type": "integer"}, "tags": {"type": "array"}}})
    )
    cli(*JOB, "--schema", "s.json", "-o", "a.parquet", status=3)
    cli("run", "a.parquet", "-o", "b.parquet", "--embed", "id")
    first, second = parquet.read_table("b.parquet").to_pylist()
    assert list(first.values())[2:] == ["x", -2, '["a"]', None, [3, 0.5], None]
    assert (
        list(first) == ["id", "Body", "id_2", "n", "tags", "error", "embedding", "error_2"]
        and "does not satisfy the schema" in second["error"]
    )


def test_lines_of_either_dialect_run_as_they_are(site, cli):
    site.worker()
    chat = {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": {"model": "m", "messages": [{"role": "user", "content": "one"}]},
    }
    Path("in.jsonl").write_text("\n".join(map(json.dumps, [chat, {"prompt": "two", "external_reference": "b"}])))
    cli("run", "in.jsonl", "-o", "out.jsonl")
    one, two = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert (one["custom_id"], one["answer"], one["body"], two["external_reference"], two["answer"]) == (
        "a",
        "one",
        chat["body"],
        "b",
        "two",
    )
    assert one["result"]["choices"][0]["finish_reason"] == "stop"


def test_a_sample_gives_an_estimate_and_is_not_run_twice(site, cli):
    backend = site.worker()
    tickets(*(f"row {number}" for number in range(50)))
    said = cli(*JOB, "--sample", 5)
    assert len(backend.seen) == 5 and "all 50 rows: 100 prompt tokens" in said and backend.prompts[0] in said
    assert not Path("out.csv").exists()
    cli(*JOB)
    assert len(backend.seen) == 50 and all(row[1] == row[2] for row in written()[1:])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", "{bodies}"], "did you mean 'Body'"),
        (["--prompt", "Classify it."], "names no column"),
        (["--schema", "bad.json"], "cannot be enforced"),
        (["--schema", "in.csv"], "JSON"),
        (["--embed", "body"], "--prompt does not go"),
        (["--prompt", "{id} {Customer's body}"], "No column"),
        (["--retry-failed"], "has not run"),
        (["--model", "n"], "one of"),
        (["-o", "in.csv"], "is the input"),
        (["-o", "nowhere/out.csv"], "folder"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_queued(site, cli, flags, words):
    tickets("a")
    Path("bad.json").write_text('{"type": "sting"}')
    with pytest.raises(SlackwaterError, match=words):
        cli(*JOB, *flags)
    assert site.store.overview.is_unused() and json.loads(cli("batches", "jobs", "--json")) == []


def test_ctrl_c_a_changed_prompt_a_cancel_and_a_resume_repeat_no_finished_row(site, cli):
    backend = site.worker()
    tickets("one", "!block", "three")
    with subprocess.Popen(
        [SLACKWATER, *JOB], env=environment(**site.variables), stderr=subprocess.PIPE, text=True
    ) as process:
        job = wait_for(
            lambda: [each for each in json.loads(cli("batches", "jobs", "--json")) if each["succeeded"] == 2]
        )[0]["id"]
        with pytest.raises(SlackwaterError, match="another terminal"):
            cli(*JOB)
        process.send_signal(signal.SIGINT)
        assert (
            "2 of 3 rows done, which are kept.\nThe server goes on" in (said := process.communicate()[1])
            and f"cancel {job}" in said
        )
    assert process.returncode == 130 and "3  three" in cli("batches", "tail", job)

    said = cli(*JOB, "--prompt", "Row {id}")
    assert f"{job}, with another prompt" in said and [row[2] for row in written()[1:]] == [
        "Row 000",
        "Row 001",
        "Row 002",
    ]
    (batch,) = json.loads(cli("batches", "cancel", job, "--json"))
    assert (
        batch["status"] == "cancelled"
        and batch["request_id"] in cli("batches")
        and "three" in cli("batches", "tail", batch["request_id"])
    )

    backend.seen.clear()
    backend.release()
    cli(*JOB)
    assert backend.prompts == ["!block"] and all(row[1] == row[2] for row in written()[1:])
    assert "m: 0 queued" in cli("status") and batch["request_id"] in cli("status")
    cli("batches", "delete", job)
    assert batch["request_id"] not in cli("batches", "list") and job not in cli("batches", "jobs")


def test_a_resume_reads_on_past_pages_that_were_cut_at_their_size_limit(site, cli, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(batch_routes, "MAX_PAGE_BYTES", 1)
    monkeypatch.setattr(stored_batches, "PAGE_BYTES", 1)
    backend = site.worker()
    tickets("one", "!block", "three")
    with monkeypatch.context() as patch:
        patch.setattr(runner, "collect", interrupted)
        cli(*JOB, status=130)
    (batch,) = json.loads(cli("batches", "--json"))
    path = f"{site.ai}/batches/{batch['request_id']}"
    wait_for(lambda: site.admin.get(path).json()["result"]["progress"]["succeeded"] == 2)
    site.admin.post(f"{path}/cancel").raise_for_status()
    backend.release()
    cli(*JOB)
    assert [row[2] for row in written()[1:]] == ["one", "!block", "three"]


def test_a_submit_whose_answer_was_lost_is_found_by_a_cancel_and_keeps_its_model_while_the_server_is_down(
    site, cli, monkeypatch
):
    def interrupted(*_):
        raise KeyboardInterrupt

    tickets("one")
    site.store.catalogue.set_aliases({})
    wait_for(lambda: len(site.http.get("/v1/models").json()["data"]) == 1)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "submitted", interrupted)
        job = cli(*JOB[:-2], status=130).split()[-1]
    with monkeypatch.context() as patch, pytest.raises(SlackwaterError, match=f"{job} has unfinished work"):
        patch.setattr(site, "variables", site.variables | {"SLACKWATER_URL": None, "SLACKWATER_PORT": str(free_port())})
        cli(*JOB[:-2])
    cli("batches", "cancel", job)
    assert [batch["status"] for batch in json.loads(cli("batches", "--json"))] == ["cancelled"]

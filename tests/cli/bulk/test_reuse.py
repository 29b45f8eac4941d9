"""Which rows run again after a change, and which take an earlier answer."""

import csv
import itertools
import json
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from slackwater.cli.bulk.servers import own_origin
from slackwater.client import api
from slackwater.client.jobs import Job, PromptTask, reuse, runner
from slackwater.client.jobs.staging import stage, staging_folder
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings
from slackwater.core.units import duration
from tests.cli.bulk.test_command import JOB, cli, tickets, written  # noqa: F401
from tests.support.services import wait_for


@pytest.fixture
def run(request, site):
    """Runs the job, and returns the prompts that reached the backend. `run.said` is what the command printed."""
    invoke = request.getfixturevalue("cli")

    def run(*flags, status=0, command=JOB):
        run.backend.seen.clear()
        run.said = invoke(*command, *flags, status=status)
        return sorted(run.backend.prompts)

    run.backend, run.cli = site.worker(slots=256, context_length=64), invoke
    return run


def answers():
    return [row[2] for row in written()[1:]]


def jobs(run):
    return [job["id"] for job in json.loads(run.cli("batches", "jobs", "--json"))]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("size", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_three_edits_two_new_rows_and_a_sort_run_five_requests(run, size):
    bodies = [f"t{number}" for number in range(size)]
    tickets(*bodies)
    assert len(run()) == size
    bodies[3], bodies[50], bodies[-1] = "e1", "e2", "e3"
    tickets(*(bodies := sorted([*bodies, "n1", "t5x"], reverse=True)))
    assert run() == ["e1", "e2", "e3", "n1", "t5x"]
    assert answers() == bodies and f"Reused {size - 3:,} answers" in run.said and "out.csv exists" in run.said


def test_equal_rows_keep_an_answer_each_under_sampling_and_fresh_replaces_them(run):
    numbers = itertools.count()
    run.backend.reply = lambda _: str(next(numbers))
    tickets("a", "a")
    assert run("--temperature", 1) == ["a", "a"]
    before = answers()
    tickets("a", "b", "a", "a")
    assert run("--temperature", 1) == ["a", "b"]
    assert len(set(answers())) == 4 and answers()[::2] == before
    assert len(run("--temperature", 1, "--fresh")) == 4 and "Reused" not in run.said
    renewed = answers()
    tickets("a", "b")
    assert run("--temperature", 1) == [] and answers() == renewed[:2] and min(map(int, renewed)) == 4


def test_a_new_row_that_equals_an_answered_one_does_not_run_without_sampling(run):
    tickets("a")
    run()
    tickets("a", "a", "a")
    assert run() == [] and answers() == ["a"] * 3
    assert len(run("--system", "Be brief.")) == 3


def test_cut_answers_are_marked_and_another_limit_runs_only_what_it_changes(run):
    tickets("a", "b b b", "c c c c c")
    run("--max-tokens", 4)
    assert [row[2:] for row in written()[2:]] == [
        ["b b b", ""],
        ["c c c c", "The answer was cut short by the limit on tokens."],
    ]
    assert "Raise --max-tokens" in run.said and "--retry-failed" not in run.said
    assert run("--max-tokens", 9) == ["c c c c c"]
    assert run("--max-tokens", 2) == ["b b b", "c c c c c"] and answers() == ["a", "b b", "c c"]
    tickets("c c c c c")
    assert run("--max-tokens", 2) == [] and "cut short" in written()[1][3]


def test_a_higher_limit_runs_the_answers_that_were_cut_under_a_schema(run):
    Path("s.json").write_text('{"properties": {"n": {"type": "string"}}}')
    tickets('{"n":"a"}', long := '{"n": "a b c"}')
    run("--schema", "s.json", "--max-tokens", 2, status=3)
    assert run("--schema", "s.json", "--max-tokens", 2, status=3) == []
    assert run("--schema", "s.json", "--max-tokens", 9) == [long] and answers() == ["a", "a b c"]


def test_a_failure_is_not_reused(run):
    tickets("!fail", "a")
    run(status=3)
    assert "Add --retry-failed to run 1 failed" in run.said
    tickets("a", "!fail")
    assert run("--retry-failed", status=3) == ["!fail"]


def test_truncate_cuts_the_longest_cell_until_the_answer_has_room(run):
    run.backend.reply = lambda _: "yes " * 20
    tickets("short", "word " * 500)
    flags = "--prompt", "Ticket: {body} Its id is {id}."
    run(*flags, status=3)
    assert "Add --truncate" in run.said and "--retry-failed" not in run.said
    sent = min(run(*flags, "--truncate"), key=len)
    assert sent.startswith("Ticket: word word") and sent.endswith(" Its id is 001.") and 30 < len(sent.split()) <= 44
    assert answers() == ["yes " * 20] * 2 and "1 rows had their longest cell cut" in run.said
    tickets("short", "word " * 500, "new")
    assert len(run(*flags, status=3)) == 2  # An answer to a shortened row is not one to the whole row.


def test_another_account_or_server_gets_its_own_answers(run, site):
    tickets("a")
    run()
    site.variables["SLACKWATER_API_KEY"] = site.secret
    assert run() == ["a"]
    site.variables["SLACKWATER_API_KEY"] = site.new_key()[0].headers["authorization"].split()[1]
    assert run() == []
    site.variables["SLACKWATER_URL"] = str(site.another_gateway().base_url)
    assert run() == ["a"]


def test_an_attached_server_does_not_get_the_job_of_the_model_that_has_its_name(tmp_path):
    def job_on(origin):
        (task := PromptTask("{body}")).bind(["body"])
        with (
            staging_folder(tmp_path) as folder,
            closing(stage(folder, task, [(1, ["a"])], lambda _: "m", lambda _: origin, 1000)) as job,
        ):
            return job.id

    first = job_on(own_origin(Settings(), "m"))
    assert job_on(own_origin(Settings(attach=("m=http://127.0.0.1:1/v1",)), "m")) != first
    assert job_on("http://127.0.0.1:1 admin") == first  # The local server has been started since.


@pytest.mark.parametrize("old_first", [True, False])
def test_a_job_runs_and_resumes_while_only_some_gateways_have_the_usage_route(run, monkeypatch, old_first):
    def use_gateway(old):  # Release 73b6fa9 answers that route as any unknown one.
        monkeypatch.setattr(api, "USAGE_PATH", path + "-unknown" * old)

    path = api.USAGE_PATH
    tickets("a", "b")
    use_gateway(old_first)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "collect", interrupt)
        run(status=130)
    wait_for(lambda: len(run.backend.seen) == 2)
    use_gateway(not old_first)
    assert run() == [] and answers() == ["a", "b"] and len(jobs(run)) == 1


def test_an_edit_waits_for_the_rows_that_the_earlier_job_has_on_the_server(run, monkeypatch):
    tickets("one", "!block", "three")
    with monkeypatch.context() as patch:
        patch.setattr(runner, "collect", interrupt)
        run(status=130)
    wait_for(lambda: run.backend.blocked and len(run.backend.seen) == 3)
    run.backend.reply = lambda prompt: (run.backend.release(), prompt)[1]
    tickets("!block", "one", "new")
    assert run() == ["new"] and answers() == ["!block", "one", "new"] and "not sent twice" in run.said


def test_rows_that_the_earlier_job_loses_are_sent_after_all(run, site, monkeypatch):
    tickets("!block")
    with monkeypatch.context() as patch:
        patch.setattr(runner, "collect", interrupt)
        run(status=130)
    wait_for(lambda: run.backend.blocked)
    (batch,), follow = json.loads(run.cli("batches", "--json")), runner.JobRunner._follow_awaited

    def cancel_then_follow(self):
        site.admin.post(f"{site.ai}/batches/{batch['request_id']}/cancel")
        run.backend.release()
        return follow(self)

    monkeypatch.setattr(runner.JobRunner, "_follow_awaited", cancel_then_follow)
    tickets("new", "!block")
    assert run() == ["!block", "new"] and answers() == ["new", "!block"]


def test_deleting_a_job_deletes_its_answers(run):
    tickets("a")
    run()
    run.cli("batches", "delete", *jobs(run))
    tickets("a", "b")
    assert run() == ["a", "b"]


def test_a_delete_that_is_interrupted_leaves_no_half_of_a_job(run, monkeypatch):
    def half(folder, rmtree=shutil.rmtree):
        rmtree(folder / "input")
        raise KeyboardInterrupt

    tickets("a")
    run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", half)
        Job.named(Path("mine"), jobs(run)[0]).remove()
    assert run() == ["a"] and answers() == ["a"]


def test_a_job_without_digests_lends_its_answers_once_its_command_is_given_again(run):
    tickets("a")
    run()
    with closing(Job.named(Path("mine"), jobs(run)[0])) as job:  # as 73b6fa9 left it
        job.db.executescript("DROP TABLE digests; DROP TABLE lengths")
        job.update(used_at=None, origin=None, reuse_key=None, copies=None)
    assert run() == []
    tickets("b", "a")
    assert run() == ["b"]


def test_only_an_old_job_that_has_no_input_file_is_removed(run):
    made = []
    for body in "ab":
        tickets(body)
        run()
        made.append(run.said.partition(":")[0])
        with closing(Job.named(Path("mine"), made[-1])) as job:
            job.update(used_at=time.time() - (reuse.KEPT_DAYS + 1) * 86_400)
    shutil.rmtree(job.folder / "input")  # A frame's job has none.
    reuse.prune(Path("mine"))
    assert jobs(run) == [made[0]]


def test_lines_of_requests_are_reused_whatever_their_ids_and_order(run):
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--model", "m"]
    Path("in.jsonl").write_text('{"prompt": "a", "seed": 1, "external_reference": "1"}')
    run(command=command)
    Path("in.jsonl").write_text('{"seed": 2, "prompt": "a"}\n{"seed": 1, "prompt": "a", "external_reference": "2"}')
    assert run(command=command) == ["a"] and run.backend.seen[0][0].sampling.seed == 2


def test_a_sample_that_ended_while_nobody_watched_is_timed_by_the_server(run, site, monkeypatch):
    tickets(*(f"r{number}" for number in range(100)))
    with monkeypatch.context() as patch:
        patch.setattr(runner, "collect", interrupt)
        run.backend.token_s = 0.2
        run("--sample", 2, status=130)
    wait_for(lambda: json.loads(run.cli("batches", "--json"))[0]["ended_at"])
    run("--sample", 2)
    with closing(Job.named(Path("mine"), jobs(run)[0])) as job:
        seconds = job.seconds_run()
    assert seconds >= 0.2 and f"that is {duration(50 * seconds)};" in run.said


def test_a_byte_order_mark_is_kept_and_a_long_cell_is_named_as_the_user_sees_it(run):
    with Path("in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Body", "log"], ["é\né", ""], ["b", "x" * 40_000]])
    run()
    assert Path("out.csv").read_bytes().startswith("\ufeffBody,log,answer".encode())
    with pytest.raises(SlackwaterError, match="Row 3 has 40,000 characters in its column 'log'"):
        run("-o", "out.xlsx")


def test_decomposed_accents_ask_the_same_and_stay_as_they_were_in_the_output(run):
    tickets("cafe\u0301")
    assert (run(), written()[1][1]) == (["caf\u00e9"], "cafe\u0301")
    tickets("caf\u00e9")
    assert run() == []

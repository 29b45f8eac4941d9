"""What the commands set and say about priorities, deadlines, budgets and holds."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from slackwater.cli.bulk import report
from slackwater.core.errors import SlackwaterError
from slackwater.workers.tasks import sweeps
from tests.cli.bulk.test_command import JOB, cli, tickets, written  # noqa: F401
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture
def run(request):
    return request.getfixturevalue("cli")


def test_run_says_what_holds_it_and_how_to_lift_that(site, run, monkeypatch):
    said = []
    monkeypatch.setattr(report, "print_status", said.append)
    run("pause")
    site.worker()
    tickets("a", "b")
    with ThreadPoolExecutor(1) as operator:

        def resume_once_told():
            try:
                wait_for(lambda: any("slackwater resume m" in line for line in said))
            finally:
                site.admin.patch("/admin/models/m/controls", json={"paused": False})

        resumed = operator.submit(resume_once_told)
        run(*JOB, "--priority", 3)
        resumed.result()
    assert any(line.startswith("Held since") for line in said) and site.get("batches")[0]["priority"] == 3


def test_rows_that_expire_are_marked_and_the_same_command_runs_them(site, run, monkeypatch):
    monkeypatch.setattr(sweeps, "SWEEP_S", 0.05)
    backend = site.worker()
    site.tasks()
    tickets("quick", "!block")
    assert "1 rows expired before they ran" in run(*JOB, "--completion-window", "2s", status=3)
    assert [row[2:] for row in written()[1:]] == [["quick", ""], ["", "It expired before it ran."]]
    backend.release()
    run(*JOB)
    assert backend.prompts == ["quick", "!block", "!block"]


def test_status_and_batches_show_a_hold_and_change_a_priority(site, run):
    site.http = site.admin
    batch_id = site.submit("a")
    for command in (["status"], ["batches", "show", batch_id], ["batches", "list"]):
        said = run(*command)
        assert " held " in said and f"{batch_id}: Held since" in said and "slackwater worker --model m" in said
    assert json.loads(run("batches", "priority", batch_id, -3, "--json"))[0]["priority"] == -3


def test_an_operator_sets_weights_budgets_and_hours_and_an_account_sees_its_own(site, run):
    assert run("accounts", "set", "alice", "--weight", 2.5, "--monthly-budget", 40).split()[-4:-1] == [
        "alice",
        "2.5",
        "$40.00",
    ]
    assert "a budget of 1,250" in run("keys", "set", site.key.id, "--token-budget", 1250)
    assert json.loads(run("controls", "m", "--hours", "22-6", "--time-zone", "Asia/Tokyo"))["hours"] == "22-6"
    assert "in its hours, 22-6 (Asia/Tokyo)" in run("resume")
    assert json.loads(run("controls", "m", "--no-hours"))["hours"] is None
    for wrong, words in (
        (["--monthly-budget", "nan"], "a number"),
        (["--monthly-budget", 1, "--no-monthly-budget"], "not both"),
    ):
        with pytest.raises(SlackwaterError, match=words):
            run("accounts", "set", "alice", *wrong)
    site.variables["SLACKWATER_API_KEY"] = site.secret
    said = run("usage")
    assert "of $40.00 this month" in said and "0 of its 1,250 tokens" in said
    assert run("usage", "--csv", "--by", "model").lstrip("\ufeff").startswith("model,requests")

"""Priorities, start times, deadlines, hours and budgets, through the routes, a worker and the tasks."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from slackwater.client import BatchWarning, Client
from slackwater.workers.tasks import sweeps
from tests.app.routes.test_openai_batches import Jobs, line
from tests.support.services import wait_for

DOLLAR_FOR_100 = {"input": 1e4, "cached_input": 1e4, "output": 1e4, "queued_discount": 0}


@pytest.fixture
def site(site_on_each_database, monkeypatch):
    monkeypatch.setattr(sweeps, "SWEEP_S", 0.05)
    return site_on_each_database


def in_seconds(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def cause(site, batch_id):
    return site.poll(batch_id).get("hold", {}).get("cause")


def test_priorities_order_the_batches_of_both_apis_and_can_be_changed(site):
    jobs = Jobs(site)
    last, raised = site.submit("last"), site.submit("raised", priority=-1)
    filed = jobs.create([line("a", "filed")], extra_body={"priority": 2})
    jobs.until(
        filed, lambda now: now.status == "in_progress" and now.priority == 2 and now.hold["cause"] == "no_worker"
    )
    single = site.run({"prompt": "single", "priority": 3}, "?queueRequest=true")
    assert site.http.patch(f"{site.ai}/batches/{raised}", json={"priority": 9}).json()["result"]["priority"] == 9
    assert site.http.patch(f"/v1/batches/{filed.id}", json={"priority": 4}).json()["priority"] == 4
    backend = site.worker(slots=1)
    site.finished(last)
    assert (single.status_code, backend.prompts) == (202, ["raised", "filed", "single", "last"])
    assert site.http.patch(f"{site.ai}/batches/{last}", json={"priority": 1}).status_code == 409


def test_a_start_time_outlasts_a_restart_and_a_deadline_keeps_finished_results(site, start):
    jobs, due = Jobs(site), time.time() + 1.5
    later = site.submit("later", not_before=in_seconds(1.5))
    filed = jobs.create([line("a", "filed")], extra_body={"not_before": in_seconds(3000)})
    restarted = start(database_url=site.settings.database_url)
    restarted.worker()
    restarted.tasks()
    assert restarted.finished(later)["responses"][0]["success"]
    assert restarted.store.batches.get(site.key.account, later).started_at >= due
    assert jobs.until(filed, lambda now: now.hold).hold["cause"] == "not_due"

    cut = restarted.submit("quick", "!block", completion_window="2s")
    quick, blocked = restarted.finished(cut)["responses"]
    assert (quick["result"]["response"], blocked["error"]["code"]) == ("quick", 3007)
    assert site.http.get(f"{site.ai}/batches/{cut}").json()["result"]["expired"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"priority": "high"}, "`priority` must be a whole number"),
        ({"priority": 1.5}, "`priority` must be a whole number"),
        ({"priority": 10**9}, "1,000,000"),
        ({"not_before": "2027-03-01T22:00"}, "no offset"),
        ({"not_before": "tonight"}, "ISO 8601"),
        ({"not_before": "9999-12-31T23:59:59-23:00"}, "check the year"),
        ({"not_before": in_seconds(86400), "completion_window": "1h"}, "after the end of `completion_window`"),
        ({"completion_window": "0s"}, '"30m"'),
        ({"requests": [{"prompt": "a", "not_before": in_seconds(9)}]}, "move it beside `requests`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schedule_that_makes_no_sense_is_refused_by_name(shared, fields, words):
    answer = shared.run({"requests": [{"prompt": "a"}], **fields}, "?queueRequest=true")
    assert (answer.status_code, words in answer.json()["errors"][0]["message"]) == (400, True), answer.text
    assert shared.batches() == []


def test_a_live_request_cannot_have_a_start_time(shared):
    assert "only for queued work" in shared.run({"prompt": "a", "not_before": in_seconds(9)}).text


def test_outside_its_hours_a_model_answers_live_requests_and_holds_its_queue(site):
    hour = datetime.now(UTC).hour
    path, closed = "/admin/models/m/controls", f"{(hour + 3) % 24}:00-{(hour + 4) % 24}:00"
    for wrong, words in (({"hours": "nights"}, "22:00-06:00"), ({"time_zone": "../etc/passwd"}, "Europe/Berlin")):
        assert words in site.admin.patch(path, json=wrong).json()["errors"][0]["message"]
    assert site.admin.patch(path, json={"hours": closed, "time_zone": "etc/utc"}).json()["time_zone"] == "Etc/UTC"
    with Client(site.url, site.secret) as client:
        with pytest.warns(BatchWarning, match="held until after its deadline"):
            batch_id = client.submit("m", ["night"], completion_window="30m")
        backend = site.worker()
        assert client.run("m", "live").response == "live"
        with pytest.raises(TimeoutError, match=r"Held since .* until .*--no-hours"):
            client.wait(batch_id, timeout_s=0.1)
        assert backend.prompts == ["live"]
        assert 'slackwater_held_items{cause="outside_hours",model="m"} 1.0' in site.admin.get("/metrics").text
        site.admin.patch(path, json={"hours": None}).raise_for_status()
        assert client.wait(batch_id).status == "succeeded"


def test_a_keys_budget_holds_its_batch_across_a_restart_until_it_is_raised(site):
    site.http, key_id = site.new_key(token_budget=50)
    site.tasks()
    batch_id = site.submit(*["one two three four"] * 30)
    with ExitStack() as stack:
        site.worker(stack)
        wait_for(lambda: cause(site, batch_id) == "over_budget")
    site.worker()
    own = site.http.get(f"{site.ai}/usage").json()["result"]
    assert own["key"] == {"id": key_id, "token_budget": 50, "tokens_used": 56}
    assert "seconds_left" not in site.poll(batch_id)
    site.admin.patch(f"/admin/keys/{key_id}", json={"token_budget": 10**6}).raise_for_status()
    assert [each["success"] for each in site.finished(batch_id)["responses"]] == [True] * 30


def test_a_monthly_budget_refuses_live_work_holds_queued_work_and_is_announced(site, receiver):
    site.admin.put("/admin/models/m/prices", json=DOLLAR_FOR_100).raise_for_status()
    kinds = ["slackwater.budget.warning", "slackwater.budget.exhausted"]
    endpoint = {"name": "ops", "url": receiver.url, "event_types": kinds}
    secret = site.admin.post("/v1/webhook_endpoints", json=endpoint).json()["signing_secret"]
    site.admin.patch("/admin/accounts/alice", json={"monthly_budget": 0.1, "weight": 2}).raise_for_status()
    site.worker()
    site.tasks()
    first = site.submit(*["a"] * 9)
    (post,) = receiver.wait("budget.exhausted")
    data = Webhook(secret).verify(post.body, post.headers)["data"]
    assert data == {"account": "alice", "month": f"{datetime.now(UTC):%Y-%m}", "monthly_budget": 0.1, "spent": 0.1}
    assert len(receiver.wait("budget.warning")) == 1

    wait_for(lambda: "monthly budget" in site.run({"prompt": "a"}).text)
    second = site.run({"prompt": "b"}, "?queueRequest=true").json()["result"]
    assert ("next month" in second["warning"], cause(site, second["request_id"])) == (True, "over_budget")
    site.admin.patch("/admin/accounts/alice", json={"monthly_budget": None}).raise_for_status()
    assert site.finished(first) and site.finished(second["request_id"])
    assert site.run({"prompt": "a"}).status_code == 200


def test_an_account_reads_its_own_usage_and_no_others(site):
    site.worker()
    site.finished(site.submit("one two"))
    other, _ = site.new_key("bob")
    assert other.get(f"{site.ai}/usage", params={"by": "account"}).json()["result"]["usage"] == []
    assert other.patch("/admin/accounts/bob", json={"weight": 9}).status_code == 403
    assert site.admin.patch("/admin/accounts/nobody", json={"weight": 9}).status_code == 404
    with Client(site.url, site.secret) as client:
        report = client.usage(by="model")
    assert (report.account.name, [(each.model, each.prompt_tokens) for each in report.lines]) == ("alice", [("m", 2)])

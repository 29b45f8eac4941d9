"""Batches and webhooks, as an operator handles them."""

import json

from slackwater.core.errors import Failure, Kind
from slackwater.core.events import BATCH_EVENTS
from slackwater.core.schedule import Schedule
from slackwater.store.queue.batches import end_early, find_batch
from slackwater.store.reporting import inspection
from slackwater.store.types import EndReason, NewItem
from tests.store import support as s
from tests.support.services import Reply, wait_for


def test_batches_are_found_by_id_account_model_and_status_and_paged(site_on_each_database):
    site = site_on_each_database
    site.worker()
    fine, mixed, running = site.submit("a"), site.submit("a", "!fail"), site.submit("!block")
    his = site.new_key("Bob_1")[0].post(f"{site.ai}/run/{site.alias}?queueRequest=true", json={"prompt": "!fail"})
    his = his.json()["result"]["request_id"]

    def found(**query):
        return [batch["id"] for batch in site.get("batches", **query)]

    wait_for(lambda: found(status="open") == found(status="running") == [running])
    assert found(q="bob_") == found(q="KIMI") == found(q=his[:13].upper()) == found(status="failed") == [his]
    assert (found(status="succeeded"), found(status="with_failures")) == ([mixed, fine], [his, mixed])
    assert found(q=f"batch_{his.replace('-', '')}") == found(q=f"resp_{his.replace('-', '')[:12]}") == [his]
    assert (found(q="%"), found(model="other"), found(after=running, limit=1)) == ([], [], [mixed])


def test_items_show_their_input_output_and_error_while_the_batch_runs(site_on_each_database):
    site = site_on_each_database
    backend = site.worker(slots=1)
    batch = site.submit("north\u2028south", "!fail", "!block", "later")
    wait_for(lambda: site.get(f"batches/{batch}")["progress"]["pending"] == 2 and backend.active)
    items = site.get(f"batches/{batch}/items", characters=5)
    assert [(item["status"], item["input"], item["output"], item["cut"]) for item in items[:3]] == [
        ("succeeded", "north", "north", True),
        ("failed", "!fail", None, False),
        ("running", "!bloc", None, True),
    ]
    assert site.get(f"batches/{batch}/items", only="failed")[0]["error"] == "The script failed this request."
    assert site.get(f"batches/{batch}/items", only="running")[0]["index"] == 2
    lines = site.admin.get(f"/admin/batches/{batch}/results.jsonl").text.splitlines()
    assert [json.loads(line)["result"].get("response") for line in lines] == ["north\u2028south", None]


def test_a_retry_queues_only_the_unanswered_items_for_their_owner_and_only_once(site_on_each_database, monkeypatch):
    monkeypatch.setattr(inspection, "_PAGE_ROWS", 2)
    site = site_on_each_database
    backend = site.worker()
    requests = [
        {"prompt": prompt, "external_reference": str(row)} for row, prompt in enumerate(["!fail", "a"] * 3 + ["!block"])
    ]
    batch = site.run({"requests": requests}, "?queueRequest=true").json()["result"]["request_id"]
    wait_for(lambda: site.get(f"batches/{batch}")["progress"]["pending"] == 1)
    assert site.admin.post(f"/admin/batches/{batch}/retry").status_code == 409
    site.admin.post(f"/admin/batches/{batch}/cancel").raise_for_status()
    backend.reply = lambda _: "mended"
    first, again = (site.admin.post(f"/admin/batches/{batch}/retry").json()["id"] for _ in range(2))
    responses = site.finished(first)["responses"]
    assert [(each["external_reference"], each["result"]["response"]) for each in responses] == [
        (row, "mended") for row in "0246"
    ]
    assert (again, site.get(f"batches/{batch}")["progress"]["failed"]) == (first, 3)


def test_cancels_and_retries_report_and_log_what_they_did(site_on_each_database):
    site = site_on_each_database
    invalid = NewItem(Failure(Kind.INVALID_REQUEST, "`messages` is missing."))
    first = site.store.ingest.submit(site.key, "m", [invalid, *s.prompts(1), invalid], schedule=Schedule(priority=4)).id

    def post(batch, verb):
        change = site.admin.post(f"/admin/batches/{batch}/{verb}").raise_for_status().json()
        assert site.get("actions")[0]["action"] == change["message"]
        return change

    assert post(first, "cancel")["message"] == f"Cancelled the batch {first}, with 3 unfinished items."
    assert post(first, "cancel")["message"] == f"Did not cancel the batch {first}: it had already been cancelled."
    retry = post(first, "retry")
    assert retry["message"].startswith(f"Queued 1 item of the batch {first} as the batch {retry['id']}. Items 0, 2 can")
    assert (retry["retry_of"], retry["priority"]) == (first, 4)
    assert [each["retried_as"] for each in site.get("batches")] == [None, retry["id"]]
    post(retry["id"], "cancel")
    assert post(first, "retry")["message"] == (
        f"Queued nothing: the batch {first} was already retried as the batch {retry['id']}, which has been cancelled. "
        "Retry that one to run what is left."
    )
    site.admin.delete(f"/admin/batches/{retry['id']}")
    assert post(first, "retry")["message"].startswith("Queued 1 item")

    hopeless = site.store.ingest.submit(site.key, "m", [invalid]).id
    post(hopeless, "cancel")
    refusal = site.admin.post(f"/admin/batches/{hopeless}/retry")
    assert (refusal.status_code, "Nothing was queued. Item 0 cannot be retried" in refusal.text) == (409, True)


def test_expired_and_cancelled_batches_are_told_apart(site_on_each_database):
    site = site_on_each_database
    batches = {ending: site.submit("a") for ending in (EndReason.EXPIRED, EndReason.CANCELLED)}
    for ending, batch in batches.items():
        with site.store.database.write() as connection:
            end_early(connection, find_batch(connection, None, batch, lock=True), ending)
    for ending, batch in batches.items():
        assert [(each["id"], each["ending"]) for each in site.get("batches", status=ending.value)] == [(batch, ending)]
        assert site.get(f"batches/{batch}/items")[0]["expired"] == (ending is EndReason.EXPIRED)
    assert site.get("batches", status="failed") == []


def test_a_test_event_a_rotation_and_a_redelivery_reach_the_receiver(site_on_each_database, receiver):
    site = site_on_each_database
    site.tasks()
    new = {"account": "alice", "name": "jobs", "url": f"{receiver.url}?token=hunter2", "event_types": BATCH_EVENTS}
    made = site.admin.post("/admin/webhooks/endpoints", json=new).json()
    path = f"/admin/webhooks/endpoints/{made['id']}"
    receiver.respond = lambda _: Reply(503, body=b"back soon \0\xff" + b"!" * 9000)
    site.admin.post(f"{path}/test").raise_for_status()
    (delivery,) = wait_for(lambda: site.get("webhooks/deliveries", state="failed"))
    (attempt,) = delivery["attempts"]
    assert (attempt["outcome"], attempt["body"][:12], len(attempt["body"])) == ("HTTP 503", "back soon \0\ufffd", 500)
    assert (delivery["url"], site.batches(), site.get("overview")["concerns"]) == (receiver.url, [], [])

    receiver.respond = lambda _: Reply()
    secrets = [made["signing_secret"]]
    for count, keep_old in enumerate((True, False), 2):
        secrets.append(site.admin.post(f"{path}/rotate", json={"keep_old": keep_old}).json()["signing_secret"])
        site.admin.post(f"/admin/webhooks/deliveries/{delivery['id']}/redeliver").raise_for_status()
        post = receiver.wait(count=count)[-1]
        assert all(post.verify(secret)["type"] == "slackwater.webhook.test" for secret in secrets[-1 - keep_old :])
        assert len(post.headers["webhook-signature"].split()) == 1 + keep_old
    assert len({(post.headers["webhook-id"], post.body) for post in receiver.posts}) == 1
    wait_for(
        lambda: (
            [each["outcome"] for each in site.get("webhooks/deliveries")[0]["attempts"]]
            == ["HTTP 503", "HTTP 200", "HTTP 200"]
        )
    )

    site.admin.delete(path).raise_for_status()
    assert site.admin.post(f"/admin/webhooks/deliveries/{delivery['id']}/redeliver").status_code == 409

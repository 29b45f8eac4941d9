"""Submitting, polling, cancelling and listing batches."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.services import wait_for

QUEUE = "?queueRequest=true"


def test_cloudflare_package_submits_with_no_worker_up_and_polls_results_in_order(site_on_each_database):
    site = site_on_each_database
    ai = site.cloudflare().ai
    requests = [
        {"messages": [{"role": "user", "content": "one two three"}], "external_reference": "row-17"},
        {"prompt": "fig " * 100},
        {"prompt": "four", "stream": True},
    ]
    job = ai.run(site.alias, account_id="a", extra_query={"queueRequest": True}, extra_body={"requests": requests})
    assert job == {"status": "queued", "request_id": job["request_id"], "model": site.alias}

    def poll():
        return ai.run(site.alias, account_id="a", extra_body={"request_id": job["request_id"]})

    waiting = poll()
    assert waiting.pop("hold")["cause"] == "no_worker"
    assert waiting == {**job, "progress": {"total": 3, "succeeded": 0, "failed": 0, "cancelled": 0, "pending": 3}}
    site.worker(context_length=64)
    wait_for(lambda: "status" not in poll())
    result = poll()
    assert result.keys() == {"responses", "usage"}
    first, second, third = result["responses"]
    assert (first["id"], first["external_reference"], first["result"]["response"]) == (0, "row-17", "one two three")
    assert (second["id"], second["success"], second["result"], second["error"]["code"]) == (1, False, {}, 5021)
    assert (third["id"], third["success"], third["external_reference"]) == (2, True, None)
    assert result["usage"]["total_tokens"] == 8
    assert poll() == result


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", {"queueRequest": True, "requests": [{"prompt": "a"}]}),
        ("", {"requests": [{"prompt": "a"}], "options": {"queueRequest": True, "tags": ["t"]}}),
        ("?queueRequest=True&rejectIfBusy=true", {"prompt": "a"}),
    ],
)
def test_queueing_can_be_asked_for_in_three_places(shared, query, body):
    answer = shared.run(body, query)
    assert answer.status_code == 202
    poll = {"request_id": answer.json()["result"]["request_id"]}
    responses = wait_for(lambda: shared.run(poll, QUEUE).json()["result"].get("responses"))
    assert [item["result"]["response"] for item in responses] == ["a"]


def test_nul_survives_in_prompts_replies_and_references(site_on_each_database):
    site = site_on_each_database
    site.worker()
    texts = ["pe\x00ar", "pe\\u0000ar", "plain \U0001f350"]
    job = site.run({"requests": [{"prompt": text, "external_reference": text} for text in texts]}, QUEUE).json()
    responses = site.finished(job["result"]["request_id"])["responses"]
    assert [(item["result"]["response"], item["external_reference"]) for item in responses] == [(t, t) for t in texts]
    assert site.run({"prompt": texts[0]}).json()["result"]["response"] == texts[0]


def test_simultaneous_submits_with_one_idempotency_key_make_one_batch(site_on_each_database):
    site = site_on_each_database

    def submit(prompt):
        return site.run({"requests": [{"prompt": prompt}]}, QUEUE, headers={"Idempotency-Key": "k1"})

    with ThreadPoolExecutor(2) as pool:
        ids = {answer.json()["result"]["request_id"] for answer in pool.map(submit, "aa")}
    conflict = submit("b")
    assert (conflict.status_code, conflict.headers["x-should-retry"]) == (409, "false")
    assert [batch.id for batch in site.batches()] == list(ids)


def test_bad_item_is_named_in_one_sentence_and_nothing_is_queued(site):
    answer = site.run({"requests": [{"prompt": "a"}, {"messages": "hello"}, {"prompt": "c"}]}, QUEUE)
    message = (
        "In item 1 of `requests`, `messages` must be a list of one or more messages such as "
        '{"role": "user", "content": "Hello"}, but it is the string "hello".'
    )
    assert (answer.status_code, answer.json()["errors"]) == (400, [{"code": 5006, "message": message}])
    assert site.batches() == []


def test_results_can_be_read_while_a_batch_runs_and_cancel_keeps_them(site):
    backend = site.worker()
    job = site.submit("a", "!block", "c")
    batch = f"{site.ai}/batches/{job}"
    wait_for(lambda: site.poll(job)["progress"]["succeeded"] == 2)
    assert site.poll(job)["status"] == site.http.get(batch).json()["result"]["status"] == "running"

    def page(after):
        return site.http.get(f"{batch}/results", params={"after": after, "limit": 1}).json()["result"]

    first = page(0)
    second = page(first["cursor"])
    assert {item["result"]["response"] for item in first["responses"] + second["responses"]} == {"a", "c"}
    assert page(second["cursor"]) == {"responses": [], "cursor": second["cursor"], "done": False}

    cancelled = site.http.post(f"{batch}/cancel").json()["result"]
    assert (cancelled["status"], cancelled["progress"]["cancelled"]) == ("cancelled", 1)
    last = page(second["cursor"])
    assert (last["responses"][0]["id"], last["responses"][0]["error"]["code"], last["done"]) == (1, 3008, True)
    assert [item["success"] for item in site.poll(job)["responses"]] == [True, False, True]
    wait_for(lambda: backend.active == 0)


def test_list_pages_newest_first_and_says_how_each_batch_ended(site):
    site.worker()
    jobs = [site.submit(*prompts) for prompts in (["a", "!fail"], ["!fail"], ["b"])]
    for job in jobs:
        site.finished(job)
    first = site.http.get(f"{site.ai}/batches", params={"limit": 2, "model": site.alias}).json()["result"]
    rest = site.http.get(f"{site.ai}/batches", params={"limit": 2, "after": jobs[1]}).json()["result"]
    listed = [(batch["request_id"], batch["status"]) for batch in first["batches"] + rest["batches"]]
    assert listed == [(jobs[2], "succeeded"), (jobs[1], "failed"), (jobs[0], "succeeded")]
    assert (first["has_more"], rest["has_more"]) == (True, False)


def test_large_batch_goes_in_beside_a_sync_request_and_comes_out_whole(site):
    count = 2500
    site.client(site.admin_key).patch("/admin/models/m/controls", json={"paused": True}).raise_for_status()
    backend = site.worker()
    requests = [{"prompt": f"item {n}", "external_reference": f"{n:200}"} for n in range(count)]
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(site.run, {"prompt": "!block"})
        wait_for(lambda: backend.active)
        job = site.run({"requests": requests}, QUEUE).json()["result"]["request_id"]
        backend.release()
        assert live.result().status_code == 200
    site.http.post(f"{site.ai}/batches/{job}/cancel")
    assert [(item["id"], int(item["external_reference"])) for item in site.poll(job)["responses"]] == [
        (n, n) for n in range(count)
    ]


def test_another_account_cannot_see_or_touch_a_batch(site):
    job = site.submit("a")
    other = site.client(site.store.keys.create("bob")[1])
    batch = f"{site.ai}/batches/{job}"
    for answer in (
        other.post(f"{site.ai}/run/m", json={"request_id": job}),
        other.get(batch),
        other.get(f"{batch}/results"),
        other.post(f"{batch}/cancel"),
        other.get(f"{site.ai}/batches?after={job}"),
    ):
        assert (answer.status_code, answer.json()["errors"][0]["code"]) == (404, 5504)
    assert other.get(f"{site.ai}/batches").json()["result"]["batches"] == []
    assert site.poll(job)["status"] == "queued"

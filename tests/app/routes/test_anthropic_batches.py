"""Message Batches, through the `anthropic` package."""

from datetime import UTC, datetime, timedelta

import anthropic
import pytest
from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse

from slackwater.core.models import ModelInfo
from tests.support.anthropic_clients import ask, client_of, results_of
from tests.support.services import wait_for

PATH = "/v1/messages/batches"


def connect(site):
    return site.stack.enter_context(client_of(site.url, site.secret))


def items(*params):
    return [{"custom_id": f"r{index}", "params": each} for index, each in enumerate(params)]


def counts(batch):
    return {name: count for name, count in batch.request_counts if count}


def test_a_batch_waits_for_a_worker_and_each_request_gets_one_result(site_on_each_database):
    site = site_on_each_database
    client = connect(site)
    batches = client.messages.batches
    faults = [ask("!fail"), ask(max_tokens=-1), ask(model="other"), ask(stream=True), ask(priority=1)]
    batch = batches.create(requests=items(ask("a\u2028b\0"), ask("c d", model=site.alias), *faults))
    assert (batch.processing_status, counts(batch), batch.results_url) == ("in_progress", {"processing": 7}, None)
    assert (batch.expires_at - batch.created_at).total_seconds() == pytest.approx(86400, abs=60)
    assert batch.hold["cause"] == "no_worker"
    assert site.http.get(f"{PATH}/{batch.id}/results").status_code == 400
    with pytest.raises(anthropic.BadRequestError, match="cancel it first"):
        batches.delete(batch.id)

    site.worker()
    first, second, *errors = results_of(client, batch).values()
    assert [each.message.content[0].text for each in (first, second)] == ["a\u2028b\0", "c d"]
    assert first.message.id != second.message.id
    assert [each.error.error.type for each in errors] == [
        "api_error",
        "invalid_request_error",
        "not_found_error",
        *["invalid_request_error"] * 2,
    ]
    ended = MessageBatch.model_validate(site.another_gateway().get(f"{PATH}/{batch.id}").json())
    assert counts(ended) == {"succeeded": 2, "errored": 5}
    lines = site.http.get(batches.retrieve(batch.id).results_url).iter_lines()
    assert len([MessageBatchIndividualResponse.model_validate_json(line) for line in lines]) == 7
    assert len(list(client.beta.messages.batches.results(batch.id))) == 7

    assert batches.delete(batch.id).id == batch.id
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(batch.id)


def test_cancel_and_the_deadline_keep_finished_results(site_on_each_database):
    site = site_on_each_database
    client = connect(site)
    batches = client.messages.batches
    late = batches.create(requests=items(ask("!block")), extra_body={"completion_window": "1s"})
    batch = batches.create(requests=items(ask(), ask("!block")))
    site.worker()
    site.tasks()
    wait_for(lambda: batches.retrieve(batch.id).request_counts.succeeded)
    assert batches.cancel(batch.id).processing_status == "canceling"
    assert [each.type for each in results_of(client, batch).values()] == ["succeeded", "canceled"]
    again = batches.cancel(batch.id)
    assert (again.processing_status, counts(again)) == ("ended", {"succeeded": 1, "canceled": 1})
    assert again.cancel_initiated_at
    assert results_of(client, late)["r0"].type == "expired" and counts(batches.retrieve(late.id)) == {"expired": 1}


def test_pages_go_both_ways_and_hold_only_the_accounts_message_batches(site_on_each_database):
    site = site_on_each_database
    client = connect(site)
    batches = client.messages.batches
    other = site.submit("a")
    ids = [batches.create(requests=items(ask())).id for _ in range(5)][::-1]
    assert [each.id for each in batches.list(limit=2)] == ids
    page = batches.list(limit=2, before_id=ids[3])
    assert ([each.id for each in page.data], page.has_more) == (ids[1:3], True)
    assert [each.id for each in page.get_next_page().data] == ids[:1]
    stranger = client.with_options(api_key=site.store.keys.create("bob")[1]).messages.batches
    assert stranger.list().data == []
    for call in (stranger.retrieve, stranger.cancel, stranger.delete):
        with pytest.raises(anthropic.NotFoundError):
            call(ids[0])
    for wrong in (f"msgbatch_{other.replace('-', '')}", "%00"):
        assert site.http.get(f"{PATH}/{wrong}").status_code == 404


def test_a_batch_that_cannot_run_as_a_whole_stores_nothing(start):
    site = start(max_batch_requests=3)
    site.store.catalogue.register(ModelInfo("second", 512))
    for body, status, words in (
        ({"requests": []}, 400, "`requests` is empty"),
        ({"requests": items(ask()) * 2}, 400, "In item 1 of `requests`, `custom_id` repeats `r0`"),
        ({"requests": [{"custom_id": "a"}]}, 400, "`params` is missing"),
        ({"requests": items({})}, 400, "`params.model` is missing"),
        ({"requests": items(ask(model="other"))}, 404, "No model is named `other`"),
        ({"requests": items(ask(), ask(model="second"))}, 400, "send one batch for each model"),
        ({"requests": items(*[ask()] * 4)}, 413, "more than 3 items"),
        ({"requests": items(ask()), "priority": "high"}, 400, "`priority` must be"),
        ({"requests": items(ask()), "webhook_url": f"{site.url}/hook"}, 400, "--webhook-allow"),
    ):
        answer = site.http.post(PATH, json=body)
        assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True), answer.text
    assert site.batches() == []


def test_a_batch_takes_a_schedule_and_an_idempotency_key(site):
    batches, later = connect(site).messages.batches, datetime.now(UTC).replace(microsecond=0) + timedelta(days=2)
    options = {
        "extra_body": {"priority": 5, "not_before": later.isoformat(), "completion_window": "3d"},
        "extra_headers": {"idempotency-key": "once"},
    }
    batch = batches.create(requests=items(ask()), **options)
    assert (batch.priority, batch.hold["cause"], datetime.fromisoformat(batch.not_before)) == (5, "not_due", later)
    assert batches.create(requests=items(ask()), **options).id == batch.id
    with pytest.raises(anthropic.ConflictError):
        batches.create(requests=items(ask("Another.")), **options)
    assert site.http.patch(f"{PATH}/{batch.id}", json={"priority": 9}).json()["priority"] == 9


def test_operators_find_it_and_its_end_is_announced(start, receiver):
    site = start(webhook_allow=("127.0.0.1",))
    client = connect(site)
    site.worker()
    site.tasks()
    site.submit("a")
    batch = client.messages.batches.create(requests=items(ask()), extra_body={"webhook_url": receiver.url})
    results_of(client, batch)
    (found,) = site.get("batches", q=batch.id[:20])
    assert (found["anthropic_id"], found["openai_id"], found["status"]) == (batch.id, None, "succeeded")
    (item,) = site.get(f"batches/{found['id']}/items")
    assert (item["external_reference"], item["output"]) == ("r0", "Name a fruit.")
    assert found["id"].encode() in receiver.wait("batch.succeeded")[0].body
    proxied = site.http.get(f"{PATH}/{batch.id}", headers={"x-forwarded-proto": "https"})
    assert proxied.json()["results_url"] == f"{PATH}/{batch.id}/results"

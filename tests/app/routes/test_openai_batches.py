"""Files and batches, through the `openai` package."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import openai
import pytest

from slackwater.app import admission, gateway
from slackwater.app.batches import uploads, validator
from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import OPENAI_EVENTS
from slackwater.protocol.openai import batch_lines
from slackwater.store.queue import ingest, validation
from tests.store import support as s
from tests.support.services import wait_for

CHAT = "/v1/chat/completions"


def line(id, prompt="Name a fruit.", url=CHAT, **extra):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": 8} | extra
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Jobs:
    def __init__(self, site):
        self.site, self.client = site, site.openai()

    def create(self, content, endpoint=CHAT, window="24h", **options):
        content = "\n".join(content) if isinstance(content, list) else content
        file = self.client.files.create(file=content.encode() if isinstance(content, str) else content, purpose="batch")
        return self.client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window, **options)

    def until(self, batch, condition):
        return wait_for(lambda: condition(now := self.client.batches.retrieve(batch.id)) and now)

    def ended(self, batch):
        batch = self.until(batch, lambda now: now.status not in ("validating", "in_progress"))
        counts, good, bad = batch.request_counts, self.lines(batch.output_file_id), self.lines(batch.error_file_id)
        assert (counts.completed, counts.failed, counts.total) == (len(good), len(bad), len(good | bad))
        assert getattr(batch, f"{batch.status}_at") >= batch.created_at
        return batch, good, bad

    def run(self, content, **options):
        return self.ended(self.create(content, **options))

    def lines(self, file_id):
        if file_id is None:
            return {}
        content = self.client.files.content(file_id).content
        assert self.client.files.retrieve(file_id).bytes == len(content)
        return {each["custom_id"]: each for each in map(json.loads, content.decode().splitlines())}


def said(lines):
    return {id: each["response"]["body"]["choices"][0]["message"]["content"] for id, each in lines.items()}


@pytest.fixture(scope="module")
def jobs(shared):
    return Jobs(shared)


CLEAN = f"{line('a', 'Café')}\n{line('b')}\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="a byte-order mark and CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="PowerShell's UTF-16"),
        pytest.param(CLEAN.encode("utf-16-be"), id="UTF-16 with no mark"),
        pytest.param(CLEAN.replace("\n", "\n\n  \n").encode(), id="blank lines"),
        pytest.param(CLEAN.strip().encode(), id="no last newline"),
        pytest.param(CLEAN.replace("\n", "\r\n\ufeff", 1).encode("utf-8-sig") + b"\x1a", id="joined by copy"),
    ],
)
def test_a_file_as_editors_save_it_runs_as_a_clean_one_and_downloads_unchanged(jobs, content):
    batch, good, _ = jobs.run(content, metadata={"k": "pe\0ar"})
    assert (batch.status, said(good), batch.metadata) == (
        "completed",
        {"a": "Café", "b": "Name a fruit."},
        {"k": "pe\0ar"},
    )
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.model, batch.error_file_id) == (4, 4, "m", None)
    assert jobs.client.files.content(batch.input_file_id).content == content


@pytest.mark.parametrize(
    ("content", "faults"),
    [
        ("\n", [("empty_file", None)]),
        ([line("x"), line("x")], [("duplicate_custom_id", 2)]),
        (
            [line("a"), "", "{oops", line("b", url="/v1/embeddings"), line("a")],
            [("invalid_json_line", 3), ("invalid_url", 4), ("duplicate_custom_id", 5)],
        ),
        (
            [line("a"), line("b", model="n"), line("c", stream=True), line(None)],
            [("mismatched_model", 2), ("streaming_unsupported", 3), ("missing_required_parameter", 4)],
        ),
        ([line("a", model="n")], [("model_not_found", 1)]),
        ([line("a", model=None)], [("invalid_request", 1)]),
        (CLEAN.encode("cp1252"), [("invalid_json_line", 1)]),
        (CLEAN.encode("utf-16")[:-1], [("invalid_json_line", 2)]),
    ],
    ids=range(8),
)
def test_a_bad_file_fails_with_its_line_numbers_and_nothing_runs(jobs, content, faults):
    before, (batch, _, _) = len(jobs.site.backend.seen), jobs.run(content)
    assert (batch.status, [(error.code, error.line) for error in batch.errors.data]) == ("failed", faults)
    assert len(jobs.site.backend.seen) == before
    assert batch.errors.data[0].message in jobs.site.get("batches")[0]["problem"]


def test_separators_and_nul_survive_and_two_batches_keep_their_own_answers(site_on_each_database):
    site_on_each_database.worker()
    jobs, texts = Jobs(site_on_each_database), ["north\u2028south\x85east", "pe\0ar", "pe\\u0000ar"]
    made = [jobs.create([line("x", text), line(text, "id")]) for text in texts]
    assert [said(jobs.ended(batch)[1]) for batch in made] == [{"x": text, text: "id"} for text in texts]


def test_a_line_that_is_refused_fails_alone_and_so_can_every_line(jobs):
    batch, good, bad = jobs.run([line("a"), line("b", "fig " * 9000), line("c"), line("d", temperature=-3)])
    assert (batch.status, sorted(good)) == ("completed", ["a", "c"])
    errors = {
        id: (each["error"], each["response"]["status_code"], each["response"]["body"]["error"]["param"])
        for id, each in bad.items()
    }
    assert errors == {"b": (None, 400, None), "d": (None, 400, "temperature")}
    batch, _, _ = jobs.run([line(str(number), temperature=-3) for number in range(40)])
    assert (batch.status, batch.output_file_id, batch.usage.total_tokens) == ("completed", None, 0)
    assert "temperature" in jobs.site.get(f"batches/{jobs.site.batches()[0].id}/items")[0]["error"]


def test_every_endpoint_answers_in_its_own_shape(jobs):
    jobs.site.worker(name="embedder", model="e", task="embed")

    def answer(url, **body):
        return jobs.run(json.dumps({"custom_id": "a", "url": url, "body": body}), endpoint=url)[1]["a"]["response"][
            "body"
        ]

    assert answer("/v1/completions", model="m", prompt="Once")["choices"][0]["text"] == "Once"
    assert (
        openai.types.responses.Response.model_validate(answer("/v1/responses", model="m", input="Hi")).output_text
        == "Hi"
    )
    assert answer("/v1/embeddings", model="e", input="abc")["data"][0]["embedding"] == [3, 0.5]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_finished_lines_are_read_while_it_runs_and_kept_when_it_is_stopped(site_on_each_database, receiver, ending):
    site, jobs = site_on_each_database, Jobs(site_on_each_database)
    secret = site.store.endpoints.create(replace(site.key, admin=True), receiver.url, event_types=OPENAI_EVENTS).secret
    backend = site.worker(slots=2)
    site.tasks()
    batch = jobs.create([line(str(number), "!block" if number > 1 else "done") for number in range(6)])
    assert (batch.status, batch.request_counts.total) == ("validating", 0)
    running = jobs.until(batch, lambda now: now.request_counts.completed == 2 and backend.active == 2)
    rest = site.http.get(f"/v1/files/{running.output_file_id}/content?offset=1")
    assert (rest.text.count("\n"), rest.headers["x-incomplete"], rest.headers["x-last-line"]) == (1, "true", "2")

    if ending == "cancelled":
        assert jobs.client.batches.cancel(batch.id).status == "cancelling"
    else:
        with site.store.database.write() as connection:
            connection.exec_driver_sql("UPDATE batches SET deadline = created_at")
    batch, good, bad = jobs.ended(batch)
    assert (batch.status, sorted(good)) == (ending, ["0", "1"])
    assert [(each["response"], each["error"]["code"]) for each in bad.values()] == [(None, f"batch_{ending}")] * 4
    wait_for(lambda: backend.active == 0)
    (post,) = receiver.wait()
    event = jobs.client.webhooks.unwrap(post.body, post.headers, secret=secret)
    assert (event.type, event.data.id) == (f"batch.{ending}", batch.id)


def test_a_cancel_that_races_the_last_line_gives_one_end_and_one_event(site_on_each_database):
    site, jobs = site_on_each_database, Jobs(site_on_each_database)
    worker = s.new_worker(site.store)
    for _ in range(15):
        batch = jobs.create([line("a")])
        (item,) = wait_for(lambda: site.store.queue.claim(worker, 1))
        complete = partial(site.store.queue.complete, {item.lease: s.answer("a")})
        cancel = partial(site.http.post, f"/v1/batches/{batch.id}/cancel")
        with ThreadPoolExecutor(2) as pool:
            cancelled, accepted = pool.map(lambda call: call(), [cancel, complete])
        assert (jobs.ended(batch)[0].status, cancelled.status_code) == (
            ("completed", 409) if accepted else ("cancelled", 200)
        )
    with site.store.database.read() as connection:
        assert (
            connection.exec_driver_sql("SELECT count(*) FROM events WHERE substr(type, 1, 6) = 'batch.'").scalar() == 15
        )


def test_a_lost_worker_costs_no_line_and_repeats_none(site):
    jobs = Jobs(site)
    batch = jobs.create([line(str(number), "!block" if number >= 7 else str(number)) for number in range(20)])
    with ExitStack() as stack:
        first = site.worker(stack)
        jobs.until(batch, lambda now: now.request_counts.completed == 7)
        first.kill()
    (second := site.worker()).release()
    assert len(jobs.ended(batch)[1]) == 20 and set(second.prompts) == {"!block"}


def test_another_gateway_finishes_reading_a_file_that_was_left_half_read(database_url, start, monkeypatch):
    monkeypatch.setattr(gateway, "TAKE_OVER_EVERY_S", 0.1)
    monkeypatch.setattr(validation, "SILENT_S", 0.3)
    monkeypatch.setattr(ingest, "CHUNK_ROWS", 7)
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 100)
    site, read = start(database_url=database_url), []

    def dying(endpoint, body):
        read.append(body)
        if len(read) == 17:
            raise validator._Stopping
        return batch_lines.request_of(endpoint, body)

    monkeypatch.setattr(validator, "request_of", dying)
    site.worker()
    site.tasks()
    jobs = Jobs(site)
    batch = jobs.create([line(str(number), str(number)) for number in range(30)])
    assert jobs.client.files.delete(batch.input_file_id).deleted
    assert said(jobs.ended(batch)[1]) == {str(number): str(number) for number in range(30)}
    with site.store.database.read() as connection:
        wait_for(lambda: not connection.exec_driver_sql("SELECT count(*) FROM file_chunks").scalar())


WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}}}


def test_a_schema_check_that_cannot_start_fails_no_line(start, monkeypatch):
    monkeypatch.setattr(gateway, "TAKE_OVER_EVERY_S", 0.1)
    monkeypatch.setattr(validation, "SILENT_S", 0.1)
    errors = [RequestError(Kind.UNAVAILABLE, "The process that checks schemas did not start; try again.")]

    def schema_problem(*_):
        if errors:
            raise errors.pop()
        return ""

    monkeypatch.setattr(admission, "schema_problem", schema_problem)
    (site := start()).worker()
    assert said(Jobs(site).run([line("a", "{}", **WITH_SCHEMA)])[1]) == {"a": "{}"} and not errors


def test_an_accounts_slow_files_keep_no_other_accounts_file_waiting(start, monkeypatch):
    monkeypatch.setattr(validator, "_THREADS", 2)
    site, finish = start(), threading.Event()
    site.stack.callback(finish.set)
    monkeypatch.setattr(admission, "schema_problem", lambda *_: "" if finish.wait() else "never")
    alice, bob = Jobs(site), Jobs(site)
    bob.client.api_key = site.store.keys.create("bob")[1]
    slow = [alice.create([line("a", **WITH_SCHEMA)]) for _ in range(3)]
    bob.until(bob.create([line("b")]), lambda now: now.status == "in_progress")
    assert {alice.client.batches.retrieve(each.id).status for each in slow} == {"validating"}


def test_a_repeated_create_with_a_key_makes_one_batch(site_on_each_database):
    client = site_on_each_database.openai()
    one, other = (client.files.create(file=line(id).encode(), purpose="batch").id for id in "ab")
    create = partial(
        client.batches.create, endpoint=CHAT, completion_window="24h", extra_headers={"Idempotency-Key": "k1"}
    )
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda id: create(input_file_id=id).id, [one, one]))) == 1
    with pytest.raises(openai.ConflictError):
        create(input_file_id=other)


def test_lists_are_paged_even_while_files_are_deleted(site):
    site.worker()
    jobs = Jobs(site)
    made = [jobs.run([line("a")], window="90m")[0] for _ in range(3)]
    site.submit("not one of OpenAI's")
    assert [batch.id for batch in jobs.client.batches.list(limit=2)] == [batch.id for batch in reversed(made)]
    assert made[0].expires_at - made[0].created_at == pytest.approx(5400, abs=1)
    assert [file.id for file in jobs.client.files.list(purpose="batch_output", order="asc")] == [
        each.output_file_id for each in made
    ]
    assert len([jobs.client.files.delete(file.id) for file in jobs.client.files.list(limit=2)]) == 6
    assert jobs.client.files.list().data == []
    again = jobs.client.batches.create(input_file_id=made[0].input_file_id, endpoint=CHAT, completion_window="24h")
    assert jobs.ended(again)[0].errors.data[0].param == "file_id"


def test_an_upload_past_a_limit_or_for_another_purpose_is_refused_and_leaves_nothing(site, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_FILE_BYTES", 50)
    files = site.openai().files
    kept = files.create(
        file=("é.jsonl", b"{}"), purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    assert (kept.filename, kept.expires_at) == ("é.jsonl", pytest.approx(time.time() + 3600, abs=60))
    for options, reason in (
        ({"file": b"x" * 51, "purpose": "batch"}, "limit"),
        ({"file": b"x", "purpose": "vision"}, "purpose"),
    ):
        with pytest.raises(openai.APIStatusError, match=reason):
            files.create(**options)
    assert site.http.post("/v1/files", json={}).status_code == 400
    assert [file.id for file in files.list()] == [kept.id]


def test_a_batch_near_its_deadline_goes_first_in_its_account(site):
    site.submit(*["plain"] * 9)
    jobs = Jobs(site)
    jobs.until(
        jobs.create([line(str(number), "urgent") for number in range(4)]), lambda now: now.status == "in_progress"
    )
    with site.store.database.write() as connection:
        connection.exec_driver_sql("UPDATE batches SET created_at = created_at - 100000")
    site.store.timekeeping.reorder()
    worker = s.new_worker(site.store)
    claimed = [item.request.messages[0]["content"] for _ in range(3) for item in site.store.queue.claim(worker, 2)]
    assert claimed == ["urgent"] * 4 + ["plain"] * 2


def test_a_file_past_the_keys_cap_leaves_no_rows_and_a_revoked_keys_file_still_runs(site, monkeypatch):
    monkeypatch.setattr(ingest, "CHUNK_ROWS", 2)
    jobs, (key, site.secret) = Jobs(site), site.store.keys.create("alice", max_queued_items=5)
    capped = Jobs(site)
    assert (
        "5 items queued"
        in jobs.ended(capped.create([line(str(number)) for number in range(9)]))[0].errors.data[0].message
    )
    with site.store.database.read() as connection:
        wait_for(lambda: not connection.exec_driver_sql("SELECT count(*) FROM payloads").scalar())

    read = validation.Validation.input_of
    monkeypatch.setattr(
        validation.Validation,
        "input_of",
        lambda *given: site.admin.post(f"/admin/keys/{key.id}/revoke").raise_for_status() and read(*given),
    )
    site.worker()
    assert len(jobs.ended(capped.create([line("a")]))[1]) == 1


def test_an_offset_counts_the_lines_of_its_own_file(site_on_each_database):
    site_on_each_database.worker()
    jobs = Jobs(site_on_each_database)
    batch, *files = jobs.run([line(str(number), "!fail" if number % 3 else "fine") for number in range(30)])
    for file_id, lines in zip((batch.output_file_id, batch.error_file_id), files, strict=True):
        rest = jobs.client.files.content(file_id, extra_query={"offset": 4}).text.splitlines()
        assert [json.loads(each)["custom_id"] for each in rest] == list(lines)[4:]

"""Results that 73b6fa9 stored from an attached server's odd answers, and then could not read or add to."""

import json

import sqlalchemy as sa

from slackwater.core.requests import Tier
from slackwater.core.settings import Settings
from slackwater.store import Store, codec, tables
from slackwater.store.types import Key, UsageRecord
from tests.app.routes.test_openai_batches import Jobs, line
from tests.release.installation import DATA, connect, restore
from tests.store import support as s
from tests.support.services import wait_for

UNCHECKED = {name: bytes.fromhex(body) for name, body in json.loads((DATA / "unchecked.json").read_text()).items()}
SCORES = UNCHECKED.pop("true for a score")
DAMAGED = [b"", b"\x02\xc1", b"\x02\x80", b"\x7f{}", UNCHECKED["null logprob"][:-9]]
BODIES = [*UNCHECKED.values(), *DAMAGED]
TEXTS = ["kept"] * len(UNCHECKED) + [None] * len(DAMAGED)


def store_in_place_of_the_results(site, bodies):
    with site.store.database.write() as connection:
        for number, body in enumerate(bodies):
            connection.execute(tables.results.update().where(tables.results.c.number == number).values(body=body))


def test_the_values_that_were_sent_are_kept_where_they_can_be():
    (entry,) = codec.decode_outcome(UNCHECKED["logprob as text"]).choices[0].logprobs
    assert (entry.token, entry.logprob) == ("kept", -0.5)
    assert codec.decode_outcome(UNCHECKED["floats for counts"]).usage.total_tokens == 8
    assert codec.decode_outcome(SCORES).scores == ((0, 1.0), (1, 0.5))


def test_a_workers_ai_batch_is_readable_on_every_route(site):
    site.worker()
    batch = site.submit(*["fine"] * (len(BODIES) + 1))
    site.finished(batch)
    store_in_place_of_the_results(site, BODIES)
    polled = site.poll(batch)["responses"]
    assert [each["result"].get("response") for each in polled] == [*TEXTS, "fine"]
    assert polled[0]["result"]["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999
    page = site.http.get(f"{site.ai}/batches/{batch}/results").raise_for_status().json()["result"]
    assert sorted(page["responses"], key=lambda each: each["id"]) == polled
    assert list(map(json.loads, site.admin.get(f"/admin/batches/{batch}/results.jsonl").text.splitlines())) == polled
    statuses = [item["status"] for item in site.get(f"batches/{batch}/items")]
    assert statuses == ["succeeded" if text else "failed" for text in [*TEXTS, "fine"]]


def test_each_line_of_an_openai_batch_stays_in_the_file_that_counted_it(site):
    site.worker()
    jobs = Jobs(site)
    batch, *_ = jobs.run([*(line(str(number)) for number in range(len(BODIES))), line("bad", "!fail")])
    store_in_place_of_the_results(site, BODIES)
    with site.store.database.write() as connection:
        connection.execute(tables.files.update().where(tables.files.c.batch.is_not(None)).values(size=None))
    _, good, bad = jobs.ended(batch)
    bodies = [good[str(number)]["response"]["body"] for number in range(len(BODIES))]
    assert [None if "error" in body else body["choices"][0]["message"]["content"] for body in bodies] == TEXTS
    assert list(bad) == ["bad"]


def test_a_background_response_is_readable(site):
    site.worker()
    responses = site.openai().responses
    created = responses.create(model="m", input="fine", background=True)
    wait_for(lambda: responses.retrieve(created.id).status == "completed")
    for body, text in zip(BODIES, TEXTS, strict=True):
        store_in_place_of_the_results(site, [body])
        response = responses.retrieve(created.id)
        assert (response.status, response.output_text) == (("completed", text) if text else ("failed", ""))


def test_counters_that_one_answer_filled_can_be_added_to_and_summed(database_url):
    restore(database_url)
    with connect(database_url) as database:
        for table in ("usage", "batches"):
            database.execute(f"UPDATE {table} SET prompt_tokens = {2**63 - 1}")
    with Store.open(Settings(database_url=database_url)) as store:
        with store.database.read() as connection:
            row = connection.execute(tables.usage.select()).first()
        store.usage.add([UsageRecord(Key(row.key_id, row.account), row.model, Tier(row.tier), s.USAGE)])
        assert store.usage.report([])[0].prompt_tokens >= 2**53
        store.queue.complete({item.lease: s.answer("a") for item in store.queue.claim(s.new_worker(store), 8)})
        with store.database.read() as connection:
            assert connection.scalar(sa.select(sa.func.max(tables.batches.c.prompt_tokens))) > 2**53

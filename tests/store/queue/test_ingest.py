import threading
import tracemalloc

import pytest

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.results import Choice, Generation, TokenLogprob
from slackwater.store import Store, tables
from slackwater.store.queue import ingest
from slackwater.store.types import Idempotency, NewItem, Webhook
from tests.store import support as s


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(ingest, "CHUNK_ROWS", 4)


def purge(store, **options):
    store.retention.expire(None, **options)
    while store.retention.purge():
        pass


def test_nul_and_line_separators_survive_in_prompts_replies_and_references(store):
    key, worker = s.new_key(store), s.new_worker(store)
    odd = ["pe\0ar", "pe\\u0000ar", "north\u2028south\x85east", "", "plain"]
    batch = store.ingest.submit(key, s.MODEL, [NewItem(GenerateRequest(text=text), text) for text in odd])
    s.drain(store, worker)
    results = store.batches.results_in_order(key.account, batch.id)
    assert [(r.external_reference, r.outcome) for r in results] == [(text, s.answer(text)) for text in odd]


def test_every_field_of_a_request_and_a_result_is_kept(store):
    key, worker = s.new_key(store), s.new_worker(store)
    sampling = Sampling(temperature=0.3, top_k=4, logit_bias={7: -1.5}, seed=2**70, stop=("\0",), logprobs=1)
    request = GenerateRequest(messages=[{"role": "user", "content": "hi", "extra": [None, 1.5]}], sampling=sampling)
    generation = Generation((Choice("a", "length", (TokenLogprob("a", -0.1, (("b", float("-inf")),)),)),), s.USAGE)
    batch = store.ingest.submit(key, s.MODEL, [NewItem(request)], requested_model="@cf/alias")
    (item,) = store.queue.claim(worker, 1)
    store.queue.complete({item.lease: generation})
    assert (item.request, item.account, batch.requested_model) == (request, key.account, "@cf/alias")
    assert s.outcomes(store, batch) == [generation]


def test_half_a_surrogate_pair_in_a_prompt_is_refused_by_item(store):
    key = s.new_key(store)
    with pytest.raises(RequestError, match="Item 1 "):
        s.submit(store, key, ["fine", "\ud83d"])
    assert store.batches.list(key.account) == []


def test_a_result_that_cannot_be_stored_harms_no_other_in_its_flush(store):
    batch = s.submit(store, s.new_key(store), 2)
    bad, good = store.queue.claim(s.new_worker(store), 2)
    store.queue.complete({bad.lease: s.answer("\ud83d"), good.lease: s.answer("fine")})
    first, second = s.outcomes(store, batch)
    assert (first.kind, second) == (Kind.INTERNAL, s.answer("fine"))
    assert s.refresh(store, batch).usage == s.USAGE


def test_a_payload_that_cannot_be_read_fails_alone(store):
    batch = s.submit(store, s.new_key(store), 2)
    with store.database.write() as connection:
        connection.execute(tables.payloads.update().where(tables.payloads.c.number == 0).values(body=b"\x01{"))
    s.drain(store, s.new_worker(store))
    first, second = s.outcomes(store, batch)
    assert isinstance(first, Failure)
    assert second == s.answer("p1")


@pytest.mark.parametrize(
    ("items", "webhook", "param"),
    [
        (0, None, "requests"),
        (1, Webhook("ftp://127.0.0.1/"), "webhook_url"),
        (1, Webhook("http://127.0.0.1/", "not base64!"), "webhook_secret"),
    ],
)
def test_a_submit_that_could_never_finish_is_refused(store, items, webhook, param):
    with pytest.raises(RequestError) as refusal:
        s.submit(store, s.new_key(store), items, webhook=webhook)
    assert refusal.value.failure.param == param
    assert s.count(store, tables.batches) == 0


def test_a_staged_batch_is_invisible_and_holds_no_lock_between_chunks(store, small_chunks):
    key, worker = s.new_key(store), s.new_worker(store)
    seen = []

    def pause():
        store.keys.internal_token()
        seen.append((store.batches.list(key.account), store.queue.claim(worker, 1)))

    batch = s.submit(store, key, 10, pause=pause)
    assert seen == [([], [])] * 4
    s.drain(store, worker)
    assert s.outcomes(store, batch) == [s.answer(f"p{number}") for number in range(10)]


def test_a_submit_that_fails_half_way_is_purged(store, small_chunks):
    key = s.new_key(store)
    kept = s.submit(store, key, 5)
    with pytest.raises(RequestError):
        s.submit(store, key, ["fine"] * 9 + ["\ud83d"])
    assert s.count(store, tables.payloads) == 13
    purge(store)
    assert (s.count(store, tables.payloads), s.count(store, tables.batches)) == (5, 1)
    assert store.batches.list(key.account) == [kept]


def test_a_silent_submit_is_purged_and_cannot_be_queued_afterwards(store, small_chunks):
    def stall():
        assert not store.retention.expire(None)
        if s.count(store, tables.items):
            purge(store, silent_s=0)

    with pytest.raises(RequestError, match="stalled"):
        s.submit(store, s.new_key(store), 10, pause=stall)
    assert [s.count(store, table) for table in (tables.batches, tables.items, tables.payloads)] == [0, 0, 0]


def test_two_simultaneous_submits_with_one_key_give_one_batch(store, small_chunks):
    key = s.new_key(store)
    both_staging = threading.Barrier(2)

    def create():
        return s.submit(store, key, 6, idempotency=Idempotency("k1\0", b"one"), pause=lambda: both_staging.wait(60))

    first, second = s.together(create, create)
    assert first.id == second.id == create().id
    with pytest.raises(RequestError) as refusal:
        s.submit(store, key, 1, idempotency=Idempotency("k1\0", b"another"))
    assert refusal.value.failure.kind == Kind.CONFLICT
    purge(store)
    assert (s.count(store, tables.payloads), s.events(store, first)) == (6, ["queued"])


def test_idempotency_keys_belong_to_one_account(store):
    first, second = (s.submit(store, s.new_key(store, name), 1, idempotency=Idempotency("k", b"")) for name in "ab")
    assert first.id != second.id


def test_items_that_share_a_prefix_are_claimed_together_across_chunks(store, small_chunks):
    a, b = "a" * 200, "b" * 200
    sent = [a + "x" * 900 + "0", b + "1", a + "y" * 900, "short", b + "4", a + "x" * 900 + "5", "brief"]
    batch = s.submit(store, s.new_key(store), sent)
    claimed = store.queue.claim(s.new_worker(store), 10)
    assert [sent.index(text) for text in s.texts(claimed)] == [0, 5, 2, 1, 4, 3, 6]
    s.finish(store, claimed)
    assert s.outcomes(store, batch) == [s.answer(text) for text in sent]


def test_a_large_batch_is_never_held_in_memory_and_survives_a_restart_half_way(store, database_url):
    key, size, text = s.new_key(store), 4000, "x" * 8000
    tracemalloc.start()
    try:
        batch = s.submit(store, key, (text for _ in range(size)))
        worker = s.new_worker(store)
        for _ in range(size // 200):
            s.finish(store, store.queue.claim(worker, 100))
        with Store(database_url) as restarted:
            assert s.refresh(restarted, batch).succeeded == size // 2
            s.drain(restarted, s.new_worker(restarted), 100)
            assert sum(1 for _ in restarted.batches.results_in_order(key.account, batch.id)) == size
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size * len(text) / 2

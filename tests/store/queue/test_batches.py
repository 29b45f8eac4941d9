from functools import partial

import pytest

from slackwater.core.errors import Kind, RequestError
from slackwater.store.queue.batches import CANCELLED
from slackwater.store.types import BatchStatus
from tests.store import support as s


def test_cancel_keeps_finished_results_and_gives_every_other_item_one(store):
    key, worker = s.new_key(store), s.new_worker(store)
    batch = s.submit(store, key, 6)
    claimed = store.queue.claim(worker, 4)
    s.finish(store, claimed[1:3])
    running = [claimed[0], claimed[3]]
    cancelled = store.batches.cancel(key.account, batch.id)
    assert (cancelled.status, cancelled.succeeded, cancelled.cancelled) == (BatchStatus.ENDED, 2, 4)
    assert store.workers.heartbeat(worker, s.leases(running)).revoked == set(s.leases(running))
    assert s.finish(store, running) == set()
    store.queue.give_back(s.leases(running))
    assert store.queue.claim(worker, 6) == []
    assert store.batches.cancel(key.account, batch.id) == cancelled
    assert s.outcomes(store, batch) == [CANCELLED, s.answer("p1"), s.answer("p2"), *[CANCELLED] * 3]
    assert s.events(store, batch) == ["queued", "failed"]


def test_a_cancel_that_races_the_last_result_gives_one_end_and_one_event(store):
    key, worker = s.new_key(store), s.new_worker(store)
    for _ in range(200):
        batch = s.submit(store, key, 1)
        finish = partial(s.finish, store, store.queue.claim(worker, 1))
        accepted, ended = s.together(finish, partial(store.batches.cancel, key.account, batch.id))
        expected = ([s.answer("p0")], "succeeded", 0) if accepted else ([CANCELLED], "failed", 1)
        assert (s.outcomes(store, batch), *s.events(store, batch)[1:], ended.cancelled) == expected
        assert ended.status == BatchStatus.ENDED


def test_the_cursor_never_skips_a_result_that_finishes_later(store):
    key = s.new_key(store)
    batch = s.submit(store, key, 6)
    claimed = store.queue.claim(s.new_worker(store), 6)
    cursor = 0

    def turn_page():
        nonlocal cursor
        page = store.batches.results(key.account, batch.id, after=cursor, limit=2)
        cursor = page.cursor
        return [result.index for result in page.results], page.done

    s.finish(store, [claimed[4]])
    assert [turn_page(), turn_page()] == [([4], False), ([], False)]
    s.finish(store, [claimed[1]])
    store.batches.cancel(key.account, batch.id)
    assert [turn_page() for _ in range(4)] == [([1, 0], False), ([2, 3], False), ([5], True), ([], True)]
    assert store.batches.results(key.account, batch.id, after=10**30).results == ()


def test_batches_are_listed_newest_first_by_page(store):
    key = s.new_key(store)
    first, second, third = (s.submit(store, key, 1) for _ in range(3))
    s.submit(store, s.new_key(store, "other"), 1)
    assert store.batches.list(key.account, limit=2) == [third, second]
    assert store.batches.list(key.account, after=second.id) == [first]
    assert store.batches.list(key.account, model="other") == []


def test_another_accounts_batch_and_a_malformed_id_are_not_found(store):
    theirs = s.submit(store, s.new_key(store, "other"), 1)
    account = s.new_key(store).account
    for batch_id in (theirs.id, "", "a\0b", "\ud83d"):
        for call in (store.batches.get, store.batches.cancel, store.batches.results):
            with pytest.raises(RequestError) as refusal:
                call(account, batch_id)
            assert refusal.value.failure.kind == Kind.NOT_FOUND
    assert s.refresh(store, theirs) == theirs

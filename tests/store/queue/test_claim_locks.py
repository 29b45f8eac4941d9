"""A claim beside other open transactions. On SQLite, writes run one at a time, so only PostgreSQL is tested."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import sqlalchemy as sa

from slackwater.store import tables
from slackwater.store.queue.batches import end_early, find_batch
from slackwater.store.queue.claims import lease_items
from slackwater.store.queue.order import set_order_keys
from slackwater.store.types import BatchStatus
from tests.store import support as s
from tests.support.services import wait_for

pytestmark = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def started(store, key, worker, texts):
    batch = s.submit(store, key, ["first", *texts])
    s.finish(store, store.queue.claim(worker, 1))
    return batch


def leased_items(store):
    with store.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).where(tables.IS_LEASED))


def test_a_claim_does_not_wait_while_its_batchs_results_are_stored(store):
    batch = started(store, s.new_key(store), worker := s.new_worker(store), "ab")
    with ThreadPoolExecutor(1) as pool, store.database.write() as connection:
        find_batch(connection, batch.account, batch.id, lock=True)
        assert s.texts(pool.submit(store.queue.claim, worker, 2).result(timeout=8)) == ["a", "b"]


@pytest.mark.parametrize("limit", [1, 2], ids=["part of a range", "a whole range"])
def test_a_cancel_ends_the_leases_of_a_claim_that_is_under_way(store, limit):
    batch = started(store, s.new_key(store), worker := s.new_worker(store), "ab")
    with ThreadPoolExecutor(1) as pool:
        with store.database.write() as connection:
            leased = lease_items(connection, worker, limit)
            cancelling = pool.submit(store.batches.cancel, batch.account, batch.id)
            wait_for(lambda: s.waits_for_a_lock(store))
        assert (len(leased), cancelling.result().cancelled) == (limit, 2)
    assert store.queue.complete({item.lease: s.answer("late") for item, _, _ in leased}) == set()
    assert (leased_items(store), s.count(store, tables.ranges)) == (0, 0)


def test_a_claim_passes_over_a_batch_that_is_being_cancelled(store):
    key, worker = s.new_key(store), s.new_worker(store)
    cancelled, other = started(store, key, worker, "ab"), s.submit(store, key, "xy")
    with store.database.write() as connection:
        end_early(connection, find_batch(connection, key.account, cancelled.id, lock=True))
        assert s.texts(store.queue.claim(worker, 4)) == ["x", "y"]
    assert (s.refresh(store, other).status, leased_items(store)) == (BatchStatus.RUNNING, 2)


def test_a_claim_that_finds_only_locked_ranges_is_told_to_try_again(store):
    batch = started(store, s.new_key(store), worker := s.new_worker(store), "ab")
    with store.database.write() as reordering, store.database.write() as claiming:
        set_order_keys(reordering, {find_batch(reordering, batch.account, batch.id, lock=True).id: -1})
        assert lease_items(claiming, worker, 2) is None
    assert s.texts(store.queue.claim(worker, 2)) == ["a", "b"]


def test_claims_that_race_with_every_other_move_leave_each_item_one_result(store):
    key = s.new_key(store)
    batches = [s.submit(store, key, [f"{number} {item}" for item in range(30)]) for number in range(12)]

    def work(worker, dice):
        stored = []
        while claimed := store.queue.claim(worker, 9):
            returned = [item for item in claimed if dice.random() < 0.3]
            store.queue.give_back(s.leases(returned))
            accepted = s.finish(store, claimed)
            stored += [item.request.text for item in claimed if item.lease in accepted]
        return stored

    def steer(dice):
        for batch in batches[::3]:
            for _ in range(5):
                with store.database.write() as connection:
                    locked = find_batch(connection, key.account, dice.choice(batches).id, lock=True)
                    set_order_keys(connection, {locked.id: dice.randrange(2)})
            store.batches.cancel(batch.account, batch.id)
        return []

    workers = (partial(work, s.new_worker(store, name), random.Random(name)) for name in "wxyz")
    stored = Counter(text for part in s.together(partial(steer, random.Random(0)), *workers) for text in part)
    ended = [s.refresh(store, batch) for batch in batches]
    assert set(stored.values()) == {1}
    assert len(stored) == sum(batch.succeeded for batch in ended) == s.count(store, tables.results)
    assert [batch.succeeded + batch.cancelled for batch in ended] == [30] * 12
    assert (leased_items(store), s.count(store, tables.ranges)) == (0, 0)

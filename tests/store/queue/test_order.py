"""Priorities, start times, deadlines and weights, as claims see them."""

import random
from collections import Counter

import pytest

from slackwater.core.activity import Activity, Snapshot
from slackwater.core.errors import Kind, RequestError
from slackwater.core.schedule import Schedule
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.store.queue import timekeeping
from slackwater.store.queue.work import work_of
from slackwater.store.types import EndReason
from tests.release.test_old_workers import items_that_73b6fa9_would_claim
from tests.store import support as s

HOUR = 3600


def submit(store, key, name, count, **schedule):
    return s.submit(store, key, [name] * count, schedule=Schedule(**schedule))


def measured(store, worker, items_per_s):
    """As if the worker had just been kept busy with items like those that `s.finish` answers."""
    done = Activity(10, queued_s=10, work=10 * items_per_s * work_of(s.USAGE, 1))
    store.history.record(worker, "device", Snapshot("GPU 0"), done, [])


def test_a_higher_priority_runs_whole_before_a_lower_one_and_equals_take_turns(store):
    key, worker = s.new_key(store), s.new_worker(store)
    for name, priority in (("low", -1), ("a", 0), ("high", 7), ("b", 0)):
        submit(store, key, name, 2, priority=priority)
    assert s.texts(store.queue.claim(worker, 7)) == ["high", "high", "a", "b", "a", "b", "low"]


def test_claims_of_any_size_follow_the_priorities_through_changes_and_retries(store):
    key, worker, rng = s.new_key(store), s.new_worker(store), random.Random(0)
    batches, priorities, ready = {}, {}, Counter()
    for step in range(60):
        name, priority = str(step), rng.randint(-2, 2)
        if step % 2 == 0:
            ready[name], priorities[name] = rng.randint(1, 9), priority
            batches[name] = submit(store, key, name, ready[name], priority=priority)
        elif +ready:
            priorities[name := rng.choice(sorted(+ready))] = priority
            store.batches.set_priority(key.account, batches[name].id, priority)
        claimed = store.queue.claim(worker, rng.randint(1, 4))
        for name in s.texts(claimed):
            assert priorities[name] == max(priorities[each] for each in +ready)
            ready[name] -= 1
        store.queue.give_back(s.leases(claimed[:1]))
        ready.update(s.texts(claimed[:1]))
        s.finish(store, claimed[1:])


def test_a_priority_takes_nothing_from_another_account(store):
    worker = s.new_worker(store)
    submit(store, s.new_key(store, "loud"), "loud", 20, priority=1_000_000, window_s=5)
    submit(store, s.new_key(store, "calm"), "calm", 20, priority=-5)
    assert Counter(s.texts(store.queue.claim(worker, 10))) == {"loud": 5, "calm": 5}


def test_the_priority_of_an_ended_or_foreign_batch_cannot_be_changed(store):
    batch = s.submit(store, s.new_key(store), 1)
    store.batches.cancel(batch.account, batch.id)
    for account, kind in ((batch.account, Kind.CONFLICT), (s.new_key(store, "other").account, Kind.NOT_FOUND)):
        with pytest.raises(RequestError) as refusal:
            store.batches.set_priority(account, batch.id, 1)
        assert refusal.value.failure.kind is kind


def test_a_batch_waits_for_its_start_time_and_holds_up_no_other(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=9 * HOUR)
    submit(store, key, "night", 2, not_before=clock.now + HOUR, priority=3)
    submit(store, key, "past", 1, not_before=clock.now - 1)
    clock.advance(HOUR - 1)
    store.timekeeping.update_holds()
    assert items_that_73b6fa9_would_claim(store) == 1
    assert s.texts(store.queue.claim(worker, 9)) == ["past"]
    assert not store.queue.has_ready_items(s.MODEL)
    submit(store, key, "day", 1)
    clock.advance(2)
    store.timekeeping.update_holds()
    assert s.texts(store.queue.claim(worker, 9)) == ["night", "night", "day"]


def test_the_order_and_the_weights_outlast_a_restart(store, database_url):
    key = s.new_key(store)
    store.accounts.change("acme", weight=3)
    submit(store, key, "later", 9, not_before=store.history.now() + HOUR, priority=9)
    submit(store, key, "low", 9)
    submit(store, key, "high", 9, priority=1)
    submit(store, s.new_key(store, "other"), "else", 9)
    with Store.open(Settings(database_url=database_url)) as restarted:
        assert Counter(s.texts(restarted.queue.claim(s.new_worker(restarted), 8))) == {"high": 6, "else": 2}


def test_a_short_window_goes_ahead_at_once_and_what_is_left_expires(store, clock):
    key, worker = s.new_key(store), s.new_worker(store)
    submit(store, key, "high", 9, priority=9)
    batch = submit(store, key, "soon", 4, window_s=3)
    first, second = store.queue.claim(worker, 2)
    s.finish(store, [first])
    clock.advance(3.5)
    store.timekeeping.expire()
    assert s.finish(store, [second]) == set()
    assert s.refresh(store, batch).ending is EndReason.EXPIRED
    done, *left = s.outcomes(store, batch)
    assert (done, [each.kind for each in left]) == (s.answer("soon"), [Kind.EXPIRED] * 3)


def test_a_deadline_passes_a_priority_only_while_it_needs_to(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=9 * HOUR)
    batch = submit(store, key, "due", 101, window_s=1000)
    s.finish(store, store.queue.claim(worker, 1))
    submit(store, key, "high", 99, priority=1)

    def next_after(seconds):
        clock.advance(seconds)
        store.timekeeping.reorder()
        return s.texts(store.queue.claim(worker, 1))[0]

    measured(store, worker, items_per_s=1)
    assert [next_after(0), next_after(700), next_after(60)] == ["high", "high", "due"]
    store.batches.set_priority(key.account, batch.id, -4)
    assert next_after(0) == "due"
    s.finish(store, store.queue.claim(worker, 50))
    assert [next_after(0), next_after(75)] == ["high", "due"]


def test_a_deadline_that_cannot_be_met_does_not_cost_a_later_one(store, clock):
    key, worker = s.new_key(store), s.new_worker(store)
    submit(store, key, "hopeless", 900, window_s=300)
    submit(store, key, "tight", 300, window_s=400)
    s.finish(store, store.queue.claim(worker, 2))
    measured(store, worker, items_per_s=1)
    store.timekeeping.reorder()
    assert set(s.texts(store.queue.claim(worker, 9))) == {"tight"}


def test_without_a_measured_rate_a_batch_goes_ahead_at_half_of_its_window(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=9 * HOUR)
    submit(store, key, "high", 9, priority=1)
    submit(store, key, "due", 9, window_s=HOUR)
    claimed = []
    for _ in range(2):
        clock.advance(0.4 * HOUR)
        store.timekeeping.reorder()
        claimed += s.texts(store.queue.claim(worker, 1))
    assert claimed == ["high", "due"]


def test_shares_follow_a_change_of_weight(store):
    worker = s.new_worker(store)
    for name in "ab":
        submit(store, s.new_key(store, name), name, 400)
    for weight in (4, 0.25):
        store.accounts.change("a", weight=weight)
        served = Counter()
        for _ in range(20):
            s.finish(store, claimed := store.queue.claim(worker, 10))
            served.update(s.texts(claimed))
        assert served["a"] / served["b"] == pytest.approx(weight, rel=0.1)


def test_one_accounts_many_deadlines_do_not_put_off_the_expiry_of_anothers(store, clock, monkeypatch):
    monkeypatch.setattr(timekeeping, "_OVERDUE", timekeeping._OVERDUE.limit(2))
    many = s.new_key(store, "many")
    for _ in range(3):
        submit(store, many, "many", 1, window_s=1)
    other = submit(store, s.new_key(store, "other"), "other", 1, window_s=2)
    clock.advance(3)
    store.timekeeping.expire()
    assert s.refresh(store, other).ending is EndReason.EXPIRED

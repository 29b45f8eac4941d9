import time
from collections import Counter
from functools import partial

import pytest
import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store import tables
from slackwater.store.queue import items as queue
from slackwater.store.types import BatchStatus, UsageRecord, Webhook
from tests.store import support as s

TOO_LONG = Failure(Kind.CONTEXT_LENGTH_EXCEEDED, "Too long.")


def test_a_batch_goes_from_queued_to_running_to_ended_with_its_counts(store):
    key, worker = s.new_key(store), s.new_worker(store)
    batch = s.submit(store, key, 3)
    assert (batch.status, batch.pending) == (BatchStatus.QUEUED, 3)
    first, second, third = store.queue.claim(worker, 5)
    store.queue.complete({third.lease: s.answer("c"), second.lease: TOO_LONG})
    running = s.refresh(store, batch)
    assert (running.status, running.succeeded, running.failed, running.pending) == (BatchStatus.RUNNING, 1, 1, 1)
    s.finish(store, [first])
    ended = s.refresh(store, batch)
    assert (ended.status, ended.usage) == (BatchStatus.ENDED, s.USAGE + s.USAGE)
    assert ended.created_at <= ended.started_at <= ended.ended_at
    assert s.outcomes(store, batch) == [s.answer("p0"), TOO_LONG, s.answer("c")]
    assert s.events(store, batch) == ["queued", "succeeded"]
    assert store.usage.totals(key.account) == [UsageRecord(key, s.MODEL, Tier.BATCH, ended.usage, 2)]


def test_a_batch_fails_only_when_every_item_does(store):
    batch = s.submit(store, s.new_key(store), 2)
    store.queue.complete(dict.fromkeys(s.leases(store.queue.claim(s.new_worker(store), 2)), TOO_LONG))
    assert (s.events(store, batch), s.refresh(store, batch).usage) == (["queued", "failed"], Usage())


def test_a_flush_that_fails_at_its_last_step_leaves_nothing_behind(store, monkeypatch):
    batch = s.submit(store, s.new_key(store), 1)
    claimed = store.queue.claim(s.new_worker(store), 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(queue, "add_usage", lambda *_: 1 / 0)
        s.finish(store, claimed)
    assert (s.refresh(store, batch).pending, s.outcomes(store, batch), s.events(store, batch)) == (1, [], ["queued"])
    assert s.finish(store, claimed) == set(s.leases(claimed))


def test_many_batches_take_no_more_statements_than_a_few_and_each_ends_in_its_own_way(store):
    key, worker, statements = s.new_key(store), s.new_worker(store), []
    sa.event.listen(store.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))

    def run(rounds):
        hooks = (Webhook(f"http://127.0.0.1:1/{number}") for number in range(3 * rounds))
        sent = [["good"], ["bad"], ["good", "held"]] * rounds
        batches = [s.submit(store, key, texts, webhook=hook) for texts, hook in zip(sent, hooks, strict=True)]
        statements.clear()
        claimed = {item.lease: item.request.text for item in store.queue.claim(worker, 200)}
        outcomes = {"good": s.answer("good"), "bad": TOO_LONG}
        store.queue.complete({lease: outcomes[text] for lease, text in claimed.items() if text != "held"})
        return len(statements), batches

    run(1)
    (few, _), (many, batches) = run(1), run(8)
    assert many <= few
    ends = [["queued", "succeeded"], ["queued", "failed"], ["queued"]] * 8
    delivered = (store.outbox.deliveries(key.account, batch.id) for batch in batches)
    assert [[each.event_type.rpartition(".")[2] for each in own] for own in delivered] == ends
    assert [s.outcomes(store, batch) for batch in batches] == [[s.answer("good")], [TOO_LONG], [s.answer("good")]] * 8
    assert [record.requests for record in store.usage.totals(key.account)] == [20]


def test_a_worker_claims_only_its_own_model(store):
    s.submit(store, s.new_key(store), 1)
    assert store.queue.claim(s.new_worker(store, model="other"), 1) == []


def test_claims_are_fair_between_accounts_and_then_between_batches(store):
    big, small, worker = s.new_key(store, "big"), s.new_key(store, "small"), s.new_worker(store)
    for name in "ab":
        s.submit(store, big, [name] * 100)
    s.submit(store, small, ["c"] * 100)
    assert Counter(s.texts(store.queue.claim(worker, 8))) == {"a": 2, "b": 2, "c": 4}
    assert Counter(store.queue.claim(worker, 1)[0].request.text for _ in range(8)) == {"a": 2, "b": 2, "c": 4}


def test_a_new_account_goes_ahead_of_a_backlog(store):
    worker = s.new_worker(store)
    s.submit(store, s.new_key(store, "big"), 100)
    store.queue.claim(worker, 4)
    s.submit(store, s.new_key(store, "small"), ["mine"])
    assert s.texts(store.queue.claim(worker, 3)) == ["mine", "p4", "p5"]


def test_a_stream_of_new_batches_does_not_starve_an_old_one(store):
    key, worker = s.new_key(store), s.new_worker(store)
    s.submit(store, key, ["old"] * 3)
    served = []
    for _ in range(10):
        s.submit(store, key, ["new"])
        served += s.texts(store.queue.claim(worker, 1))
    assert served.count("old") == 3


def test_an_item_given_back_comes_first_and_never_runs_out_of_attempts(store):
    worker = s.new_worker(store)
    s.submit(store, s.new_key(store), 3)
    for _ in range(6):
        (item,) = store.queue.claim(worker, 1)
        assert (item.request.text, item.alone) == ("p0", False)
        store.queue.give_back([item.lease])


def test_an_old_lease_is_fenced_off_even_when_the_same_worker_holds_the_new_one(store):
    worker = s.new_worker(store)
    batch = s.submit(store, s.new_key(store), 1)
    (old,) = store.queue.claim(worker, 1)
    store.queue.give_back([old.lease])
    (new,) = store.queue.claim(worker, 1)
    store.queue.report_crash([old.lease])
    assert store.queue.complete({old.lease: s.answer("old"), new.lease: s.answer("new")}) == {new.lease}
    assert store.queue.complete({new.lease: s.answer("again")}) == set()
    assert s.outcomes(store, batch) == [s.answer("new")]


def test_an_item_that_kills_the_engine_is_retried_then_retried_alone_then_failed(store):
    worker = s.new_worker(store)
    batch = s.submit(store, s.new_key(store), ["poison", "neighbour"])
    for _ in range(2):
        claimed = store.queue.claim(worker, 2)
        assert [item.alone for item in claimed] == [False, False]
        store.queue.report_crash(s.leases(claimed))
    poison, neighbour = store.queue.claim(worker, 2)
    assert poison.alone and neighbour.alone
    s.finish(store, [neighbour])
    store.queue.report_crash([poison.lease])
    failed, answered = s.outcomes(store, batch)
    assert (failed.kind, answered) == (Kind.ENGINE_DIED, s.answer("neighbour"))
    assert s.events(store, batch) == ["queued", "succeeded"]


@pytest.mark.parametrize("successor", ["same name", "other name"])
def test_a_lost_workers_items_finish_elsewhere_and_its_late_writes_are_refused(store, successor):
    batch = s.submit(store, s.new_key(store), 20)
    lost = s.new_worker(store, "same name")
    claimed = store.queue.claim(lost, 12)
    s.finish(store, claimed[:7])
    if successor == "other name":
        assert store.queue.release_dead_leases() == 0
        s.expire(store, lost)
        assert store.queue.release_dead_leases() == 5
    worker = s.new_worker(store, successor)
    assert store.queue.claim(lost, 20) == []
    redone = store.queue.claim(worker, 20)
    assert sorted(s.texts(redone)) == sorted(f"p{number}" for number in range(7, 20))
    assert store.queue.complete(dict.fromkeys(s.leases(claimed), s.answer("late"))) == set()
    heartbeat = store.workers.heartbeat(lost, s.leases(claimed[7:]))
    assert (heartbeat.revoked, heartbeat.superseded) == (set(s.leases(claimed[7:])), successor == "same name")
    s.finish(store, redone)
    assert s.outcomes(store, batch) == [s.answer(f"p{number}") for number in range(20)]


def test_expired_leases_never_fail_an_item(store):
    s.submit(store, s.new_key(store), 1)
    worker = s.new_worker(store)
    for _ in range(6):
        assert [item.alone for item in store.queue.claim(worker, 1)] == [False]
        s.expire(store, worker)
        assert store.workers.live() == []
        store.queue.release_dead_leases()
        store.workers.heartbeat(worker)
        assert store.workers.live() == [worker]


def test_a_claim_whose_answer_was_lost_is_shown_to_its_worker(store):
    s.submit(store, s.new_key(store), ["kept", "lost"])
    worker = s.new_worker(store)
    kept, lost = store.queue.claim(worker, 2)
    assert store.workers.heartbeat(worker, [kept.lease]).unnamed == set()
    with store.database.write() as connection:
        connection.execute(tables.items.update().values(claimed_at=time.time() - 2 * worker.lease_s))
    heartbeat = store.workers.heartbeat(worker, [kept.lease])
    assert (heartbeat.revoked, heartbeat.unnamed) == (set(), {lost.lease})


def test_a_worker_that_leaves_gives_its_items_back(store):
    s.submit(store, s.new_key(store), 2)
    leaving, staying = s.new_worker(store, "a"), s.new_worker(store, "b")
    store.queue.claim(leaving, 2)
    store.workers.deregister(leaving)
    assert (store.workers.live(), s.texts(store.queue.claim(staying, 2))) == ([staying], ["p0", "p1"])


def test_a_renewal_does_not_undo_a_drain_but_a_successor_starts_afresh(store):
    worker = s.new_worker(store)
    store.workers.drain([worker.id])
    s.expire(store, worker)
    assert store.workers.heartbeat(worker).draining
    assert [each.draining for each in store.workers.live()] == [True]
    assert not store.workers.heartbeat(s.new_worker(store)).draining


def test_a_fair_share_is_of_the_unfinished_items_among_the_workers_that_can_work(store):
    first = s.new_worker(store, "first")
    s.submit(store, s.new_key(store), 10)
    assert store.workers.fair_share(first, 64) == 64
    others = [s.new_worker(store, name) for name in ("second", "third")]
    s.new_worker(store, "of another model", model="other")
    store.queue.claim(others[0], 4)
    assert (store.workers.fair_share(first, 64), store.workers.fair_share(first, 3)) == (4, 3)
    store.workers.drain([others[1].id])
    assert store.workers.fair_share(first, 64) == 5


def test_the_heartbeat_brings_the_latest_controls(store):
    worker = s.new_worker(store)
    store.catalogue.set_controls(s.MODEL, Controls(paused=True))
    assert store.workers.heartbeat(worker).controls == Controls(paused=True)


def test_an_idle_system_begins_no_transaction(store):
    worker = s.new_worker(store)
    statements = []
    sa.event.listen(store.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    store.queue.claim(worker, 8)
    store.workers.heartbeat(worker)
    store.queue.release_dead_leases()
    store.retention.expire(60)
    store.retention.purge()
    store.outbox.hand_out(in_flight=8, per_receiver=2, valid_s=1)
    store.usage.add([])
    assert {statement.split()[0] for statement in statements} == {"SELECT"}


def test_racing_workers_and_cancels_share_no_item_and_never_deadlock(store):
    keys = [s.new_key(store, name) for name in "abc"]
    batches = [s.submit(store, key, [f"{key.id} {n} {i}" for i in range(25)]) for key in keys for n in range(3)]

    def work(worker):
        seen = []
        while claimed := store.queue.claim(worker, 7):
            seen += s.texts(claimed)
            s.finish(store, claimed[::-1])
        return seen

    def cancel():
        for batch in batches[::3]:
            store.batches.cancel(batch.account, batch.id)
        return []

    seen = Counter(
        text
        for part in s.together(cancel, *(partial(work, s.new_worker(store, name)) for name in "wxyz"))
        for text in part
    )
    assert set(seen.values()) == {1}
    for batch in batches:
        assert (len(s.outcomes(store, batch)), len(s.events(store, batch))) == (25, 2)
    for key in keys:
        used = sum((batch.usage for batch in store.batches.list(key.account)), Usage())
        assert [record.usage for record in store.usage.totals(key.account)] == [used]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_work_of_a_claim_and_a_sweep_does_not_grow_with_the_queue(store):
    key, worker = s.new_key(store), s.new_worker(store)
    steps = Counter()
    sa.event.listen(
        store.database.engine, "checkout", lambda sqlite, *_: sqlite.set_progress_handler(lambda: steps.update("."), 50)
    )

    def cost(depth):
        batch = s.submit(store, key, depth, pause=lambda: None)
        steps.clear()
        claimed = store.queue.claim(worker, 16)
        store.workers.heartbeat(worker, s.leases(claimed))
        store.queue.release_dead_leases()
        s.finish(store, claimed)
        store.batches.results(key.account, batch.id)
        store.batches.cancel(key.account, batch.id)
        return steps.total()

    shallow = cost(32)
    assert 0 < cost(5000) < 2 * shallow

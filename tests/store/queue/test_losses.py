"""Items whose workers go silent: dead, or only asleep."""

import threading

import pytest

from slackwater.core.errors import Kind
from slackwater.core.settings import Settings
from slackwater.store import tables
from slackwater.store.queue.leases import lock_batches
from slackwater.workers.tasks import sweeps
from tests.store import support as s


def run_until_poison(store, worker):
    """Do as a worker does, up to the start of the item "poison". True if that kills it."""
    for item in store.queue.claim(worker, 8):
        if not item.alone:
            return True
        if store.queue.start_alone(item.lease):
            if item.request.text == "poison":
                return True
            s.finish(store, [item])
    return False


def lose(store, worker):
    s.expire(store, worker)
    return store.queue.release_dead_leases()


@pytest.mark.parametrize("keeps_its_name", [True, False])
def test_an_item_that_kills_its_worker_fails_alone(store, keeps_its_name):
    batch, deaths = s.submit(store, s.new_key(store), ["before", "poison", "after"]), 0
    while deaths < 10 and run_until_poison(
        store, worker := s.new_worker(store, "w" if keeps_its_name else f"w{deaths}")
    ):
        deaths += 1
        if not keeps_its_name:
            lose(store, worker)
    before, poison, after = s.outcomes(store, batch)
    assert (deaths, before, poison.kind, after) == (5, s.answer("before"), Kind.ENGINE_DIED, s.answer("after"))
    assert s.events(store, batch) == ["queued", "succeeded"]
    store.workers.delete_stale()
    assert s.count(store, tables.lost_leases) == 0


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_workers_that_sleep_in_turn_never_fail_an_item_that_runs_alone(store, names):
    batch, workers = s.submit(store, s.new_key(store), 1), [s.new_worker(store, name) for name in names]
    for _ in range(2):
        store.queue.report_crash(s.leases(store.queue.claim(workers[0], 1)))
    for worker in workers * 4:
        store.workers.heartbeat(worker)
        (item,) = store.queue.claim(worker, 1)
        assert item.alone and store.queue.start_alone(item.lease)
        assert lose(store, worker) == 1
        assert not store.queue.start_alone(item.lease)
    assert s.refresh(store, batch).pending == 1


def test_clean_restarts_are_not_losses(store):
    s.submit(store, s.new_key(store), 1)
    for _ in range(3):
        (item,) = store.queue.claim(worker := s.new_worker(store), 1)
        store.workers.deregister(worker)
    assert not item.alone


def test_a_worker_that_comes_or_goes_takes_nothing_from_one_that_has_yet_to_renew(store):
    s.submit(store, s.new_key(store), 1)
    held = s.leases(store.queue.claim(late := s.new_worker(store, "late"), 1))
    s.expire(store, late)
    store.workers.deregister(s.new_worker(store, "other"))
    assert store.workers.heartbeat(late, held).revoked == set()


def test_a_worker_loses_its_items_only_if_it_is_silent_at_two_sweeps_in_a_row(store, monkeypatch):
    monkeypatch.setattr(sweeps, "SWEEP_S", 0)
    s.submit(store, s.new_key(store), 1)
    worker, sweeper = s.new_worker(store), sweeps.Sweeper(store, Settings())
    held = s.leases(store.queue.claim(worker, 1))
    for silent_sweeps, revoked in ((1, set()), (1, set()), (2, set(held))):
        s.expire(store, worker)
        for _ in range(silent_sweeps):
            sweeper.tick()
        assert store.workers.heartbeat(worker, held).revoked == revoked
        sweeper.tick()


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_worker_is_not_silent_while_another_writer_keeps_it_from_renewing(store):
    s.submit(store, s.new_key(store), 1)
    store.queue.claim(worker := s.new_worker(store), 1)
    s.expire(store, worker)
    found = []
    with store.database.write() as connection:
        (sweep := threading.Thread(target=lambda: found.append(store.workers.silent()))).start()
        sweep.join(0.1)
        connection.execute(tables.workers.update().values(expires_at=1e12))
    sweep.join()
    assert found == [set()]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_heartbeat_waits_for_no_batchs_lock(store):
    s.submit(store, s.new_key(store), 1)
    (item,) = store.queue.claim(worker := s.new_worker(store), 1)
    with store.database.write() as connection:
        connection.execute(tables.items.update().values(claimed_at=0))
    s.expire(store, worker)
    with store.database.write() as connection:
        lock_batches(connection, [item.lease.batch])
        assert store.workers.heartbeat(worker).unnamed == {item.lease}
    assert store.workers.live() == [worker]

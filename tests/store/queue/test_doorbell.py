import threading
from contextlib import contextmanager

import pytest
import redis

from slackwater.store import Store, StoreUnavailable
from slackwater.store.queue import doorbell
from tests.store import support as s
from tests.support.services import free_port, wait_for


@contextmanager
def watching(store):
    rings, stop = threading.Semaphore(0), threading.Event()
    thread = threading.Thread(target=store.doorbell.watch, args=(s.MODEL, rings.release, stop))
    thread.start()
    try:
        yield rings
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("dead_redis", [False, True])
def test_the_poll_rings_once_for_a_submit_and_once_for_a_retry(store, database_url, dead_redis):
    key, worker = s.new_key(store), s.new_worker(store)
    redis_url = f"redis://127.0.0.1:{free_port()}" if dead_redis else None
    with Store(database_url, redis_url) as other, watching(other) as rings:
        s.submit(other, key, 2)
        assert rings.acquire(timeout=30)
        claimed = store.queue.claim(worker, 1)
        assert not rings.acquire(timeout=4 * doorbell.POLL_S)
        other.queue.give_back(s.leases(claimed))
        assert rings.acquire(timeout=30)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_redis_rings_by_itself_and_again_after_a_restart(store, database_url, redis_server, monkeypatch):
    monkeypatch.setattr(doorbell._Poll, "has_news", lambda _: False)
    key = s.new_key(store)
    with Store(database_url, redis_server.url) as other, watching(other) as rings:
        for _ in range(2):
            with redis.Redis.from_url(redis_server.url) as client:
                wait_for(client.pubsub_channels)
            s.submit(other, key, 1)
            assert rings.acquire(timeout=30)
            redis_server.stop()
            redis_server.start()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_read_only_postgresql_is_an_outage_that_a_new_connection_ends(store):
    with store.database.read() as connection:
        connection.exec_driver_sql("SET default_transaction_read_only = on")
    with pytest.raises(StoreUnavailable):
        s.new_key(store)
    assert s.new_key(store)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_store_and_its_doorbell_outlast_a_restart_of_postgresql(store, postgres):
    key = s.new_key(store)
    with watching(store) as rings:
        first = s.submit(store, key, 1)
        assert rings.acquire(timeout=30)
        postgres.stop()
        try:
            with pytest.raises(StoreUnavailable):
                s.submit(store, key, 1)
        finally:
            postgres.start()
        second = s.submit(store, key, 1)
        assert rings.acquire(timeout=30)
    assert store.batches.list(key.account) == [second, first]

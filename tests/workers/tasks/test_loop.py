import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import redis
from celery.signals import task_prerun

from slackwater.core.errors import RequestError
from slackwater.core.settings import Settings
from slackwater.store import Store, tables
from slackwater.store.types import Webhook
from slackwater.workers.tasks import broker, loop, run_tasks
from tests.store import support as s
from tests.support.services import Receiver, Reply, free_port, wait_for

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@contextmanager
def running(store, redis_url=None, **settings):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        tasks = pool.submit(
            run_tasks, Settings(redis_url=redis_url, webhook_allow=("127.0.0.1",), **settings), store, stop
        )
        try:
            yield
        finally:
            stop.set()
            tasks.result()


@pytest.fixture
def celery_runs(monkeypatch):
    """The leases that went through Celery. None expires here, so none can go around it."""
    monkeypatch.setattr(loop, "DISPATCH_LEASE_S", 600.0)
    runs = []

    def record(args, **_):
        runs.append(args)

    task_prerun.connect(record)
    yield runs
    task_prerun.disconnect(record)


@pytest.mark.parametrize("with_redis", [False, True])
def test_celery_delivers_and_retries_until_the_receiver_accepts(store, receiver, celery_runs, with_redis, request):
    key, statuses = s.new_key(store), iter([500, 200])
    receiver.respond = lambda _: Reply(next(statuses))
    with running(store, request.getfixturevalue("redis_url") if with_redis else None):
        batch = s.submit(store, key, 1, webhook=Webhook(receiver.url))
        wait_for(lambda: store.outbox.deliveries(key.account, batch.id)[0].state == "delivered")
        assert len(celery_runs) == len(receiver.posts) == 2


@sqlite_only
def test_webhooks_arrive_while_redis_is_down(store, receiver, celery_runs):
    batch = s.submit(store, s.new_key(store), 1, webhook=Webhook(receiver.url))
    with running(store, f"redis://127.0.0.1:{free_port()}"):
        assert receiver.wait()[0].event["payload"] == {"requestId": batch.id}
    assert celery_runs == []


@sqlite_only
def test_a_message_that_the_broker_loses_is_delivered_anyway(store, receiver, monkeypatch):
    monkeypatch.setattr(loop, "DISPATCH_LEASE_S", 0.5)
    monkeypatch.setattr("celery.app.task.Task.apply_async", lambda *_: None)
    s.submit(store, s.new_key(store), 1, webhook=Webhook(receiver.url))
    with running(store):
        assert len(receiver.wait()) == 1


def test_a_batch_ends_and_is_announced_through_two_empty_restarts_of_redis(
    store, database_url, redis_server, receiver, monkeypatch
):
    monkeypatch.setattr(broker, "BYPASS_S", 0.5)
    with Store(database_url, redis_server.url) as fleet, running(fleet, redis_server.url):
        key, worker = s.new_key(fleet), s.new_worker(fleet)
        batch = s.submit(fleet, key, 20, webhook=Webhook(receiver.url))
        for _ in range(2):
            claimed = fleet.queue.claim(worker, 8)
            redis_server.stop()
            s.finish(fleet, claimed[:7])
            fleet.queue.give_back(s.leases(claimed[7:]))
            redis_server.start()
            with redis.Redis.from_url(redis_server.url) as client:
                wait_for(lambda: any(entry["cmd"] == "brpop" for entry in client.client_list()))
        s.drain(fleet, worker)
        receiver.wait("batch.succeeded")
        receiver.wait("batch.queued")  # It comes second if a restart lost its first message.
    assert (len(receiver.posts), s.refresh(store, batch).succeeded) == (2, 20)


@sqlite_only
def test_a_slow_receiver_delays_nobody_else(store, receiver, monkeypatch):
    monkeypatch.setattr(loop, "IN_FLIGHT", 8)
    monkeypatch.setattr(loop, "IN_FLIGHT_PER_RECEIVER", 2)
    key, release = s.new_key(store), threading.Event()
    with Receiver() as slow, running(store):
        slow.respond = lambda _: release.wait(60) and Reply()
        for _ in range(6):
            s.submit(store, key, 1, webhook=Webhook(slow.url))
        slow.wait(count=2)
        s.submit(store, key, 1, webhook=Webhook(receiver.url))
        receiver.wait()
        assert len(slow.posts) == 2
        release.set()
        assert len({post.headers["webhook-id"] for post in slow.wait(count=6)}) == 6


def test_the_loop_releases_dead_leases_and_purges_abandoned_submits(store):
    key, dead, alive = s.new_key(store), s.new_worker(store, "dead"), s.new_worker(store, "alive")
    s.submit(store, key, 1)
    store.queue.claim(dead, 1)
    s.expire(store, dead)
    with pytest.raises(RequestError):
        s.submit(store, key, ["fine"] * 1000 + ["\ud83d"])
    with running(store):
        assert s.texts(wait_for(lambda: store.queue.claim(alive, 1))) == ["p0"]
        wait_for(lambda: s.count(store, tables.batches) == 1)
    assert s.count(store, tables.payloads) == 1


@pytest.mark.parametrize("with_redis", [False, True])
def test_an_account_whose_endpoints_all_hang_delays_no_other(store, receiver, monkeypatch, with_redis, request):
    monkeypatch.setattr(loop, "IN_FLIGHT", 8)
    key, release = s.new_key(store), threading.Event()
    with ExitStack() as stack:
        hanging = [stack.enter_context(Receiver()) for _ in range(2)]
        for each in hanging:
            each.respond = lambda _: release.wait(600) and Reply()
            store.endpoints.create(key, each.url)
        for _ in range(8):
            s.submit(store, key, 1)
        redis_url = request.getfixturevalue("redis_url") if with_redis else None
        stack.enter_context(running(store, redis_url, webhook_timeout_s=600))
        stack.callback(release.set)
        wait_for(lambda: sum(len(each.posts) for each in hanging) >= 4)
        s.submit(store, s.new_key(store, "other"), 1, webhook=Webhook(receiver.url))
        receiver.wait()
        assert sum(len(each.posts) for each in hanging) == 4

import logging
import re
import threading
import time
from functools import partial

import pytest

from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import Failure, Kind
from slackwater.core.events import EventType
from slackwater.store import tables
from slackwater.store.accounts.keys import new_webhook_secret
from slackwater.store.types import DeliveryState, Webhook
from slackwater.workers.tasks.delivery import GIVE_UP_AFTER_S, LONGEST_RETRY_S, WebhookDeliverer, retry_delay_s
from slackwater.workers.tasks.sender import Sender
from tests.store import support as s
from tests.support.services import Reply


@pytest.fixture
def key(store):
    return store.keys.set_admin("admin")


@pytest.fixture
def deliverer(store):
    return WebhookDeliverer(store.outbox, Sender(AddressGuard(), 30.0, threading.Event()))


def due(store, **options):
    return store.outbox.hand_out(**{"in_flight": 64, "per_receiver": 8, "valid_s": 600.0} | options)


def deliver_due(store, deliverer):
    for lease in due(store):
        deliverer.deliver(lease)


def make_due(store):
    with store.database.write() as connection:
        connection.execute(tables.deliveries.update().where(tables.deliveries.c.due_at > 0).values(due_at=0))


def only_delivery(store, batch):
    (delivery,) = store.outbox.deliveries(batch.account, batch.id)
    return delivery


def test_events_have_workers_ais_shape_and_verify_with_the_submits_secret(store, key, deliverer, receiver):
    secret = new_webhook_secret()
    batch = s.submit(store, key, 1, webhook=Webhook(receiver.url, secret), requested_model="@cf/alias")
    s.drain(store, s.new_worker(store))
    deliver_due(store, deliverer)
    queued, succeeded = (post.verify(secret) for post in receiver.posts)
    assert queued["type"] == "cf.workersAi.model.batch.queued"
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", succeeded["metadata"].pop("eventTimestamp"))
    assert succeeded == {
        "type": "cf.workersAi.model.batch.succeeded",
        "source": {"type": "workersAi.model", "modelName": "@cf/alias"},
        "payload": {"requestId": batch.id},
        "metadata": {
            "accountId": key.account,
            "eventSubscriptionId": batch.id.replace("-", ""),
            "eventSchemaVersion": 1,
        },
    }


def test_a_failed_batch_says_why_under_the_accounts_default_secret(store, key, deliverer, receiver):
    batch = s.submit(store, key, 1, webhook=Webhook(receiver.url))
    (item,) = store.queue.claim(s.new_worker(store), 1)
    store.queue.complete({item.lease: Failure(Kind.CONTEXT_LENGTH_EXCEEDED, "Too long.")})
    deliver_due(store, deliverer)
    (post,) = receiver.of_type("batch.failed")
    payload = post.verify(store.keys.webhook_secret(key.account))["payload"]
    assert payload == {"requestId": batch.id, "message": "Too long.", "internalCode": 5021, "httpCode": 413}


def test_an_endpoint_gets_only_its_accounts_events_of_its_types(store, key, deliverer, receiver):
    endpoint = store.endpoints.create(key, receiver.url, event_types=[EventType.SUCCEEDED])
    batch = s.submit(store, key, 1)
    s.submit(store, s.new_key(store), 1)
    s.drain(store, s.new_worker(store))
    deliver_due(store, deliverer)
    (event,) = (post.verify(endpoint.secret) for post in receiver.posts)
    assert (event["type"], event["payload"]["requestId"]) == (EventType.SUCCEEDED, batch.id)
    assert event["metadata"]["eventSubscriptionId"] == endpoint.id


def test_an_ordinary_key_cannot_reach_a_private_address(store, deliverer, receiver):
    batch = s.submit(store, s.new_key(store), 1, webhook=Webhook(receiver.url))
    deliver_due(store, deliverer)
    assert "not public" in only_delivery(store, batch).last_outcome
    assert receiver.posts == []


def test_a_retry_waits_in_the_store_and_a_repeated_task_sends_nothing(store, key, deliverer, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.respond = lambda _: Reply(503, {"retry-after": "2000"})
    batch = s.submit(store, key, 1, webhook=Webhook(receiver.url + "?token=hunter2"))
    (lease,) = due(store)
    s.together(*[partial(deliverer.deliver, lease)] * 2)
    deliverer.deliver(lease)
    waiting = only_delivery(store, batch)
    assert (len(receiver.posts), waiting.attempts, waiting.last_outcome, due(store)) == (1, 1, "HTTP 503", [])
    assert waiting.due_at == pytest.approx(time.time() + 2000, abs=200)
    assert waiting.webhook_id in caplog.text
    assert "hunter2" not in caplog.text
    receiver.respond = lambda _: Reply(204)
    make_due(store)
    deliver_due(store, deliverer)
    assert (only_delivery(store, batch).state, only_delivery(store, batch).attempts) == (DeliveryState.DELIVERED, 2)


def test_two_scanners_hand_out_a_delivery_once(store, key, receiver):
    for _ in range(10):
        s.submit(store, key, 1, webhook=Webhook(receiver.url))
        assert sorted(map(len, s.together(*[partial(due, store, per_receiver=64)] * 2))) == [0, 1]


def test_a_sender_that_dies_after_its_post_is_repeated_with_one_id_and_a_fresh_signature(
    store, key, deliverer, receiver, monkeypatch
):
    s.submit(store, key, 1, webhook=Webhook(receiver.url))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store.outbox, "delivered", lambda *_: 1 / 0)
        deliver_due(store, deliverer)
    assert due(store) == []
    time.sleep(1)  # Signatures carry the time in whole seconds.
    make_due(store)
    deliver_due(store, deliverer)
    first, second = receiver.posts
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])
    assert first.headers["webhook-signature"] != second.headers["webhook-signature"]
    assert second.verify(store.keys.webhook_secret(key.account))


def test_a_lost_lease_is_replaced_and_then_stops_working(store, key, deliverer, receiver):
    s.submit(store, key, 1, webhook=Webhook(receiver.url))
    (lost,), (new,) = due(store, valid_s=0.0), due(store)
    deliverer.deliver(lost)
    assert (lost.overdue, new.overdue, receiver.posts) == (False, True, [])


def test_a_backlog_for_one_receiver_does_not_hide_another(store, key):
    for port in [1] * 12 + [2]:
        s.submit(store, key, 1, webhook=Webhook(f"http://127.0.0.1:{port}/"))
    urls = [store.outbox.begin(lease, lease_s=600).url for lease in due(store, in_flight=8, per_receiver=2)]
    assert urls == ["http://127.0.0.1:1/", "http://127.0.0.1:1/", "http://127.0.0.1:2/"]
    assert due(store, in_flight=8, per_receiver=2) == []


@pytest.mark.parametrize(("status", "age_s"), [(410, 0), (500, GIVE_UP_AFTER_S + 1)])
def test_a_delivery_is_given_up_when_gone_or_after_three_days(store, key, deliverer, receiver, status, age_s):
    receiver.respond = lambda _: Reply(status)
    batch = s.submit(store, key, 1, webhook=Webhook(receiver.url))
    with store.database.write() as connection:
        connection.execute(tables.events.update().values(created_at=tables.events.c.created_at - age_s))
    deliver_due(store, deliverer)
    assert (only_delivery(store, batch).state, only_delivery(store, batch).due_at) == (DeliveryState.FAILED, None)


def test_retries_back_off_with_jitter_for_three_days():
    delays = []
    while (delay_s := retry_delay_s(len(delays) + 1, sum(delays))) is not None:
        delays.append(delay_s)
    assert sum(delays) == pytest.approx(3 * 24 * 3600)
    assert delays[:11] == sorted(delays[:11])
    assert delays[0] <= 2 < max(delays) <= LONGEST_RETRY_S
    assert len(set(delays)) == len(delays)
    assert retry_delay_s(1, 0, retry_after_s=float("inf")) == GIVE_UP_AFTER_S

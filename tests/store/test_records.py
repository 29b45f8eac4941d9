"""Keys, the catalogue, usage and endpoints."""

import pytest

from slackwater.core.errors import RequestError, StartupError
from slackwater.core.events import EventType
from slackwater.core.models import Controls, ModelInfo
from slackwater.core.requests import Tier
from slackwater.store import tables
from slackwater.store.types import DeliveryState, UsageRecord
from slackwater.store.webhooks.endpoints import MAX_ENDPOINTS
from tests.store import support as s

URL = "http://127.0.0.1:1/hook"


def test_a_key_names_its_account_and_is_stored_only_as_a_hash(store):
    key, secret = store.keys.create("acme")
    assert store.keys.authenticate(secret) == key
    assert s.new_key(store, "acme").account == key.account != s.new_key(store, "other").account
    assert [store.keys.authenticate(wrong) for wrong in (secret + "x", "", "\0\ud83d")] == [None] * 3
    with store.database.read() as connection:
        assert secret not in repr(connection.execute(tables.api_keys.select()).all())


def test_a_new_admin_key_replaces_the_old_one_and_keeps_its_account(store):
    old = store.keys.set_admin("old")
    store.keys.set_admin("new")
    assert (store.keys.authenticate("old"), store.keys.authenticate("new"), old.admin) == (None, old, True)
    with pytest.raises(StartupError):
        store.keys.set_admin(store.keys.create("acme")[1])


def test_processes_that_start_together_agree_on_the_internal_token(store):
    assert len(set(s.together(*[store.keys.internal_token] * 4))) == 1


def test_registering_a_model_again_keeps_its_controls_and_aliases(store):
    store.catalogue.register(ModelInfo("m", 64))
    store.catalogue.set_aliases({"stale": "m"})
    store.catalogue.set_aliases({"@cf/a": "m"})
    store.catalogue.set_controls("m", Controls(slack=0.2))
    store.catalogue.register(ModelInfo("m", 128))
    with pytest.raises(StartupError, match="missing"):
        store.catalogue.set_aliases({"@cf/b": "missing"})
    (model,) = store.catalogue.models()
    assert (model.context_length, model.aliases, model.controls) == (128, ("@cf/a",), Controls(slack=0.2))


def test_usage_adds_up_by_key_model_and_tier(store):
    key = s.new_key(store)
    record = UsageRecord(key, s.MODEL, Tier.SYNC, s.USAGE)
    store.usage.add([record, record, UsageRecord(s.new_key(store, "other"), s.MODEL, Tier.SYNC, s.USAGE)])
    store.usage.add([record])
    s.submit(store, key, 1)
    s.drain(store, s.new_worker(store))
    assert store.usage.totals(key.account) == [
        UsageRecord(key, s.MODEL, Tier.BATCH, s.USAGE, 1),
        UsageRecord(key, s.MODEL, Tier.SYNC, s.USAGE + s.USAGE + s.USAGE, 3),
    ]


def test_an_endpoint_belongs_to_one_account_and_takes_its_deliveries_with_it(store):
    key, other = s.new_key(store), s.new_key(store, "other")
    endpoint = store.endpoints.create(key, URL, name="a\0b", event_types=[EventType.QUEUED])
    assert (store.endpoints.list(key.account), store.endpoints.list(other.account)) == ([endpoint], [])
    assert store.endpoints.get(key.account, endpoint.id).name == "a\0b"
    with pytest.raises(RequestError):
        store.endpoints.delete(other.account, endpoint.id)
    batch = s.submit(store, key, 1)
    store.endpoints.delete(key.account, endpoint.id)
    assert [delivery.state for delivery in store.outbox.deliveries(key.account, batch.id)] == [DeliveryState.FAILED]
    assert store.outbox.hand_out(in_flight=8, per_receiver=8, valid_s=1) == []


def test_unknown_event_types_and_too_many_endpoints_are_refused(store):
    key = s.new_key(store)
    with pytest.raises(RequestError, match=EventType.SUCCEEDED):
        store.endpoints.create(key, URL, event_types=["batch.succeeded"])
    for _ in range(MAX_ENDPOINTS):
        store.endpoints.create(key, URL)
    with pytest.raises(RequestError, match="delete one"):
        store.endpoints.create(key, URL)

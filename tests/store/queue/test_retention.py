import sqlalchemy as sa

from slackwater.store import tables
from slackwater.store.queue import retention
from slackwater.store.types import Idempotency, Webhook
from tests.store import support as s

OF_A_BATCH = (tables.batches, tables.items, tables.payloads, tables.results, tables.events, tables.deliveries)


def purge(store):
    """The rows that each step deleted."""
    steps, before = [], rows(store)
    while store.retention.purge():
        steps.append(before - (before := rows(store)))
    return steps


def rows(store):
    return sum(s.count(store, table) for table in OF_A_BATCH)


def test_only_batches_that_ended_long_ago_expire_and_they_go_in_chunks(store, monkeypatch):
    monkeypatch.setattr(retention, "CHUNK_ROWS", 4)
    key, worker = s.new_key(store), s.new_worker(store)
    old, recent = s.submit(store, key, 30), s.submit(store, key, 1)
    s.drain(store, worker)
    unfinished = s.submit(store, key, 1)
    with store.database.write() as connection:
        connection.execute(tables.batches.update().values(created_at=0))
        connection.execute(tables.batches.update().where(tables.batches.c.public_id == old.id).values(ended_at=0))
    usage = store.usage.totals(key.account)

    assert (store.retention.expire(None), store.retention.expire(3600), store.retention.expire(3600)) == (0, 1, 0)
    assert [batch.id for batch in store.batches.list(key.account)] == [unfinished.id, recent.id]
    steps = purge(store)
    assert (sum(steps), max(steps) <= 3 * 4) == (3 * 30 + 3, True)
    assert (s.outcomes(store, recent), store.usage.totals(key.account)) == ([s.answer("p0")], usage)


def test_deleting_a_running_batch_stops_it_and_frees_its_idempotency_key(store):
    key, worker, once = s.new_key(store), s.new_worker(store), Idempotency("once", b"body")
    batch = s.submit(store, key, 6, idempotency=once)
    claimed = store.queue.claim(worker, 4)
    s.finish(store, claimed[:2])
    store.batches.delete(key.account, batch.id)

    assert store.queue.claim(worker, 4) == []
    assert store.workers.heartbeat(worker, s.leases(claimed[2:])).revoked == set(s.leases(claimed[2:]))
    purge(store)
    assert (s.finish(store, claimed[2:]), rows(store)) == (set(), 0)
    assert s.submit(store, key, 1, idempotency=once).id != batch.id


def test_a_deleted_batch_loses_its_prompts_at_once_but_is_still_announced(store, monkeypatch):
    key = s.new_key(store)
    batch = s.submit(store, key, 2, webhook=Webhook("http://127.0.0.1:1/hook"))
    s.drain(store, s.new_worker(store))
    store.batches.delete(key.account, batch.id)
    purge(store)
    assert [s.count(store, table) for table in OF_A_BATCH] == [1, 0, 0, 0, 2, 2]

    for lease in store.outbox.hand_out(in_flight=8, per_receiver=8, valid_s=60):
        assert store.outbox.begin(lease, lease_s=60).event.batch == batch.id
        store.outbox.delivered(lease, "200")
    with store.database.write() as connection:
        connection.execute(sa.update(tables.batches).values(staged_at=0))
    purge(store)
    assert rows(store) == 0

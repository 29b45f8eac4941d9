"""How accounts share the webhook senders. Nothing is sent here."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from slackwater.store import tables
from slackwater.store.database import insert_columns
from slackwater.store.types import Webhook
from slackwater.store.webhooks import endpoints
from tests.store import support as s


def backlog(store, name, count, receivers=1, due_at=1.0):
    """An account with `count` deliveries, oldest first, that go to its receivers in turn. Gives its key."""
    key = s.new_key(store, name)
    s.submit(store, key, 1, webhook=Webhook("http://127.0.0.1:1/"))
    deliveries = tables.deliveries
    with store.database.write() as connection:
        newest = deliveries.c.id == sa.select(sa.func.max(deliveries.c.id)).scalar_subquery()
        first = connection.execute(deliveries.delete().where(newest).returning(deliveries)).one()._asdict()
        columns = {column: [value] * count for column, value in first.items() if column != "id" and value is not None}
        columns["receiver"] = [f"{key.account} 127.0.0.1 {1 + number % receivers}" for number in range(count)]
        columns["due_at"] = [due_at + number / count for number in range(count)]
        insert_columns(connection, deliveries, columns)
    return key


def hand_out(store):
    """How many attempts each account begins, if none of them ends."""
    ids = []
    while leases := store.outbox.hand_out(in_flight=64, per_receiver=4, valid_s=600):
        ids += [lease.delivery for lease in leases if store.outbox.begin(lease, lease_s=600)]
    query = sa.select(tables.accounts.c.name).join(tables.batches).join(tables.events).join(tables.deliveries)
    with store.database.read() as connection:
        return Counter(connection.scalars(query.where(tables.deliveries.c.id.in_(ids))))


def test_an_account_takes_only_half_of_the_senders_that_it_finds_free(store):
    for name, expected in {"a": 32, "b": 16, "c": 8}.items():
        backlog(store, name, 200, receivers=16)
        assert hand_out(store) == {name: expected}


def test_accounts_that_are_due_together_get_as_many_whatever_their_age(store):
    for name, due_at in {"a": 1, "b": 100, "c": 200, "not due": time.time() + 3600}.items():
        backlog(store, name, 200, receivers=16, due_at=due_at)
    assert hand_out(store) == {"a": 16, "b": 16, "c": 16}


def test_an_account_gets_no_more_leases_while_many_of_its_own_wait_for_a_sender(store):
    backlog(store, "a", 200, receivers=16)
    given = [store.outbox.hand_out(in_flight=256, per_receiver=8, valid_s=600) for _ in range(2)]
    assert list(map(len, given)) == [16, 0]


def test_a_long_backlog_for_one_receiver_hides_no_other_of_its_account(store):
    key = backlog(store, "a", 1000)
    s.submit(store, key, 1, webhook=Webhook("http://127.0.0.1:2/"))
    assert hand_out(store) == {"a": 4 + 1}


def work_of(store, action):
    """The rows that PostgreSQL reads, or SQLite's instructions in tens, which is about as many."""
    if store.database.engine.dialect.name == "sqlite":
        steps = []
        with store.database.read() as connection:
            connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        return action(), len(steps)

    def so_far():
        with store.database.read() as connection:
            connection.exec_driver_sql("SELECT pg_stat_force_next_flush()")
            total = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'deliveries'"
            return connection.exec_driver_sql(total).scalar()

    before = so_far()
    return action(), so_far() - before


@pytest.mark.parametrize("size", [12_000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("receivers", [1, 100_000])
def test_another_accounts_delivery_is_found_without_reading_the_backlog(store, size, receivers):
    backlog(store, "a", size, receivers)
    hand_out(store)
    for name in ("before statistics", "after statistics"):
        backlog(store, name, 1, due_at=100)
        leases, work = work_of(store, lambda: store.outbox.hand_out(in_flight=64, per_receiver=4, valid_s=600))
        assert (len(leases), 0 < work < 2000) == (1, True), (name, work)
        if store.database.engine.dialect.name == "postgresql":
            with store.database.write() as connection:
                connection.exec_driver_sql("ANALYZE deliveries")


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_deleting_an_endpoint_with_a_backlog_delays_no_other_accounts_delivery(store, monkeypatch):
    endpoint = store.endpoints.create(key := s.new_key(store, "a"), "http://127.0.0.1:1/")
    s.submit(store, key, 1)
    backlog(store, "b", 1)
    remove, meanwhile = endpoints.remove, []

    def remove_slowly(*arguments):
        remove(*arguments)
        meanwhile.append(pool.submit(hand_out, store).result(timeout=10))

    monkeypatch.setattr(endpoints, "remove", remove_slowly)
    with ThreadPoolExecutor(1) as pool:
        store.endpoints.delete(key.account, endpoint.id)
    assert meanwhile == [{"b": 1}] and not hand_out(store)

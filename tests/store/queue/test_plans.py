"""PostgreSQL's plans for a batch that its statistics have not seen, which is how every batch starts."""

import pytest

from slackwater.core.errors import Failure, Kind
from slackwater.store import tables
from tests.store import support as s

LARGE = 20_000


def rows_read(store, work):
    def so_far():
        with store.database.read() as connection:
            connection.exec_driver_sql("SELECT pg_stat_force_next_flush()")
            total = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE relname = ANY(%s)"
            return connection.exec_driver_sql(total, (["items", "payloads", "results"],)).scalar()

    before = so_far()
    work()
    return int(so_far() - before)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(("batches", "size"), [(0, 0), (5, 2000), (150, 1)])
def test_no_step_reads_the_whole_of_a_batch_that_is_newer_than_the_statistics(store, batches, size):
    key, worker = s.new_key(store), s.new_worker(store)
    for _ in range(batches):
        s.submit(store, key, size)
    s.drain(store, worker, 2000)
    with store.database.write() as connection:
        for table in (tables.items, tables.payloads, tables.results):
            connection.exec_driver_sql(f"ALTER TABLE {table.name} SET (autovacuum_enabled = off); ANALYZE {table.name}")
    batch = s.submit(store, key, LARGE)
    failure = Failure(Kind.INTERNAL, "It failed.")
    claimed = store.queue.claim(worker, LARGE // 2)
    store.queue.complete({each.lease: s.answer("a") if each.lease.position % 999 else failure for each in claimed})
    store.queue.claim(worker, 8)

    steps = {
        "claim and complete": lambda: s.finish(store, store.queue.claim(worker, 64)),
        "page": lambda: store.batches.results(key.account, batch.id, after=5000),
        "poll": lambda: next(store.batches.results_in_order(key.account, batch.id)),
        "items": lambda: list(store.inspection.items(batch.id, 5000, 25)),
        "failed items": lambda: list(store.inspection.items(batch.id, 0, 25, "failed")),
        "running items": lambda: list(store.inspection.items(batch.id, 0, 25, "running")),
        "cancel": lambda: store.batches.cancel(key.account, batch.id),
        "cancelled page": lambda: store.batches.results(key.account, batch.id, after=2 * LARGE - 1000),
        "cancelled poll": lambda: next(store.batches.results_in_order(key.account, batch.id)),
    }
    read = {name: rows_read(store, work) for name, work in steps.items()}
    # A page of 500 payloads and results is read twice: for its size, and for its bytes.
    assert all(0 < rows < LARGE / 8 for rows in read.values()), str(read)

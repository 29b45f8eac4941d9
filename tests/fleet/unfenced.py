"""A scripted worker with fencing switched off: it never hears that it lost a lease, and any lease may write."""

from dataclasses import replace

from slackwater.store import queue
from slackwater.store.workers import Workers
from tests import scripted


def end_any_leases(connection, leases, *, crashed=False):
    ended = []
    for batch in queue._lock(connection, {lease.batch for lease in leases}):
        named = {lease.position: lease for lease in leases if lease.batch == batch.id}
        which = {"of_batch": batch.id, "positions": list(named)}
        rows = connection.execute(queue._ITEMS, which).all()
        connection.execute(queue._END_LEASES, which | {"crashed": 0})
        ended.append((batch, [queue._Item(named[row.position], row.number, 0) for row in rows]))
    return ended


if __name__ == "__main__":
    heartbeat = Workers.heartbeat
    Workers.heartbeat = lambda *arguments: replace(heartbeat(*arguments), revoked=frozenset())
    queue._end_leases = end_any_leases
    scripted.main()

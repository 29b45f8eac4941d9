"""A scripted worker with fencing switched off: it never hears that it lost a lease, and any lease may write."""

from dataclasses import replace

from slackwater.store.queue.items import Queue
from slackwater.store.tables import items
from slackwater.store.workers import Workers
from tests.support import scripted

_complete, _heartbeat = Queue.complete, Workers.heartbeat


def complete_whatever_the_token(queue, outcomes):
    with queue._database.write() as connection:
        for batch, token in {(lease.batch, lease.token) for lease in outcomes}:
            positions = [lease.position for lease in outcomes if (lease.batch, lease.token) == (batch, token)]
            lost = items.update().where(items.c.batch == batch, items.c.position.in_(positions), items.c.token != token)
            connection.execute(lost.values(token=token, worker="stale"))
    return _complete(queue, outcomes)


if __name__ == "__main__":
    Workers.heartbeat = lambda *arguments: replace(_heartbeat(*arguments), revoked=frozenset())
    Queue.complete = complete_whatever_the_token
    scripted.main()

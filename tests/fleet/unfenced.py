"""A scripted worker with fencing switched off: it never hears that it lost a lease, and any lease may write."""

from dataclasses import replace

from slackwater.store.queue import leases
from slackwater.store.workers import Workers
from tests.support import scripted

if __name__ == "__main__":
    heartbeat = Workers.heartbeat
    Workers.heartbeat = lambda *arguments: replace(heartbeat(*arguments), revoked=frozenset())
    leases._END_LEASES = leases._RELEASE
    scripted.main()

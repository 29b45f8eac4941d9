"""Every move of an item between ready, leased and finished, each as one transaction."""

from collections.abc import Collection, Mapping

from slackwater.core.errors import Failure
from slackwater.store.accounts.usage import add_usage
from slackwater.store.codec import decode_request, encode_outcome
from slackwater.store.database import Database
from slackwater.store.queue.claims import CAN_CLAIM, lease_items
from slackwater.store.queue.completion import finish
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.leases import end_leases
from slackwater.store.queue.release import ALONE_AFTER_CRASHES, DEAD_LEASES, release
from slackwater.store.types import ClaimedItem, Lease, Outcome, Worker

_MAX_CLAIM_ROUNDS = 100


class Queue:
    """A call that names a lease that is no longer current leaves that item alone, so any call can be repeated."""

    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def claim(self, worker: Worker, limit: int) -> list[ClaimedItem]:
        """Lease up to `limit` items of the worker's model. With nothing to claim, it writes nothing."""
        for _ in range(_MAX_CLAIM_ROUNDS):
            if (claimed := self._claim(worker, limit)) is not None:
                return claimed
        return []

    def _claim(self, worker: Worker, limit: int) -> list[ClaimedItem] | None:
        """None if every item that it leased was invalid and has been failed, so the caller should claim again."""
        with self._database.read() as connection:
            if limit < 1 or not connection.scalar(CAN_CLAIM, {"model": worker.model, "worker": worker.id}):
                return []
        with self._database.write() as connection:
            leased = lease_items(connection, worker, limit)
        claimed: list[ClaimedItem] = []
        unreadable: dict[Lease, Outcome] = {}
        for item, batch, body in leased:
            request = decode_request(body)
            if isinstance(request, Failure):
                unreadable[item.lease] = request
            else:
                alone = item.crashes >= ALONE_AFTER_CRASHES
                claimed.append(ClaimedItem(item.lease, batch.public_id, batch.account, request, alone))
        self.complete(unreadable)
        return claimed if claimed or not unreadable else None

    def complete(self, outcomes: Mapping[Lease, Outcome]) -> set[Lease]:
        """Store results, with their counts, usage and any batch's end and event. Returns the leases accepted."""
        if not outcomes:
            return set()
        encoded = {lease: encode_outcome(outcome) for lease, outcome in outcomes.items()}
        accepted: set[Lease] = set()
        with self._database.write() as connection:
            used = []
            for batch, ended in end_leases(connection, outcomes):
                used.append(finish(connection, batch, {item.number: encoded[item.lease] for item in ended}))
                accepted.update(item.lease for item in ended)
            add_usage(connection, (record for record in used if record.requests))
        return accepted

    def give_back(self, leases: Collection[Lease]) -> None:
        """Return items to the front of their account's queue, with no attempt spent."""
        self._release(leases, crashed=False)

    def report_crash(self, leases: Collection[Lease]) -> None:
        """The engine died while these items ran. Each is retried, then retried alone, then failed."""
        self._release(leases, crashed=True)

    def release_dead_leases(self) -> int:
        """Give back the items of workers that expired, left or were replaced. It writes only if there are any."""
        with self._database.read() as connection:
            leases = [Lease(*row) for row in connection.execute(DEAD_LEASES)]
        self.give_back(leases)
        return len(leases)

    def _release(self, leases: Collection[Lease], *, crashed: bool) -> None:
        if not leases:
            return
        with self._database.write() as connection:
            waiting = release(connection, leases, crashed=crashed)
        for model in waiting:
            self._doorbell.ring(model)

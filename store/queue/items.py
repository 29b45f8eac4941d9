"""Every move of an item between ready, leased and finished, each as one transaction."""

import logging
from collections.abc import Collection, Mapping

from slackwater.core.errors import Failure
from slackwater.store.accounts.usage import add_usage
from slackwater.store.codec import UnknownFormat, decode_request, encode_outcome
from slackwater.store.database import Database
from slackwater.store.queue.claims import can_claim, lease_items
from slackwater.store.queue.completion import finish_batches
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.fairness import waiting_accounts
from slackwater.store.queue.filing import leave_for_newer_workers
from slackwater.store.queue.leases import end_leases
from slackwater.store.queue.losses import DEAD_LEASES, count_losses, release_after_rank_loss, release_lost, start_alone
from slackwater.store.queue.release import ALONE_AFTER_CRASHES, release
from slackwater.store.types import ClaimedItem, Lease, Outcome, Worker

log = logging.getLogger(__name__)

_MAX_CLAIM_ROUNDS = 100


class Queue:
    """A call that names a lease that is no longer current leaves that item alone, so any call can be repeated."""

    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def claim(self, worker: Worker, limit: int) -> list[ClaimedItem]:
        """Lease items of the worker's model, of up to `limit` sequences in all. An item with `n` choices has `n`.

        The first item is leased even if it has more than `limit`. With nothing to claim, it writes nothing.
        """
        for _ in range(_MAX_CLAIM_ROUNDS):
            if (claimed := self._claim(worker, limit)) is not None:
                return claimed
        return []

    def has_ready_items(self, model: str) -> bool:
        """Whether a claim would find items. Those of batches that are not due or are past a budget do not count."""
        with self._database.read() as connection:
            return bool(waiting_accounts(connection, model))

    def _claim(self, worker: Worker, limit: int) -> list[ClaimedItem] | None:
        """None if all that it chose was locked, invalid or for a newer worker, so the caller should claim again."""
        with self._database.read() as connection:
            if limit < 1 or not can_claim(connection, worker):
                return []
        with self._database.write() as connection:
            if (leased := lease_items(connection, worker, limit)) is None:
                return None
            losses = count_losses(connection, [item.lease for item, _, _ in leased])
        claimed: list[ClaimedItem] = []
        unreadable: dict[Lease, Outcome] = {}
        too_new: dict[int, str] = {}
        for item, batch, body in leased:
            try:
                request = decode_request(body)
            except UnknownFormat as error:
                too_new[batch.id] = f"Batch {batch.public_id} waits for a newer worker. {error}"
                continue
            if isinstance(request, Failure):
                unreadable[item.lease] = request
            else:
                alone = item.crashes + losses[item.lease] >= ALONE_AFTER_CRASHES
                claimed.append(ClaimedItem(item.lease, batch.public_id, batch.account, request, alone))
        self.complete(unreadable)
        if too_new:
            with self._database.write() as connection:
                leave_for_newer_workers(connection, worker.model, too_new)
            self.give_back([item.lease for item, batch, _ in leased if batch.id in too_new])
            claimed = [item for item in claimed if item.lease.batch not in too_new]
            for message in too_new.values():
                log.warning(message)
        return claimed if claimed or not leased else None

    def complete(self, outcomes: Mapping[Lease, Outcome]) -> set[Lease]:
        """Store results, with their counts, usage and any batch's end and event. Returns the leases accepted."""
        if not outcomes:
            return set()
        encoded = {lease: encode_outcome(outcome) for lease, outcome in outcomes.items()}
        usage = {lease: stored.usage for lease, (stored, _) in encoded.items() if not isinstance(stored, Failure)}
        with self._database.write() as connection:
            ended = end_leases(connection, outcomes, usage=usage)
            finished = [(batch, {item.number: encoded[item.lease] for item in own}) for batch, own in ended]
            add_usage(connection, finish_batches(connection, finished))
        return {item.lease for _, own in ended for item in own}

    def give_back(self, leases: Collection[Lease]) -> None:
        """Return items to the front of their account's queue, with no attempt spent."""
        self._release(leases, crashed=False)

    def report_crash(self, leases: Collection[Lease]) -> None:
        """The engine died while these items ran. Each is retried, then retried alone, then failed."""
        self._release(leases, crashed=True)

    def report_rank_loss(self, leases: Collection[Lease]) -> None:
        """A replica of several ranks stopped while these items ran. No attempt is spent."""
        with self._database.write() as connection:
            waiting = release_after_rank_loss(connection, leases)
        for model in waiting:
            self._doorbell.ring(model)

    def start_alone(self, lease: Lease) -> bool:
        """Call this before running an item alone. False if the lease is lost, or the item has been failed instead."""
        with self._database.write() as connection:
            return start_alone(connection, lease)

    def release_dead_leases(self, worker_ids: Collection[str] | None = None) -> int:
        """Give back the items of these workers, or of all, that expired or were replaced. With none, it only reads."""
        with self._database.read() as connection:
            rows = connection.execute(DEAD_LEASES).all()
        if not (leases := [Lease(*row[:3]) for row in rows if worker_ids is None or row.worker in worker_ids]):
            return 0
        with self._database.write() as connection:
            released, waiting = release_lost(connection, leases)
        for model in waiting:
            self._doorbell.ring(model)
        return released

    def _release(self, leases: Collection[Lease], *, crashed: bool) -> None:
        if not leases:
            return
        with self._database.write() as connection:
            waiting = release(connection, leases, crashed=crashed)
        for model in waiting:
            self._doorbell.ring(model)

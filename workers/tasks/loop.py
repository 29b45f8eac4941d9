"""The due loop. All that it knows it reads from the store, and while nothing is due it writes nothing."""

import logging
import threading
import time

from slackwater.core.addresses import AddressGuard
from slackwater.core.settings import Settings
from slackwater.store import Store, StoreUnavailable
from slackwater.store.ingest import let_others_write
from slackwater.store.types import Ticket
from slackwater.workers.tasks.broker import Broker
from slackwater.workers.tasks.delivery import Courier
from slackwater.workers.tasks.sender import Sender

log = logging.getLogger(__name__)

SCAN_S = 0.25
SWEEP_S = 2.0
# A ticket that no task has used by then was lost in the broker.
TICKET_S = 3.0
IN_FLIGHT = 128
IN_FLIGHT_PER_RECEIVER = 8


def run_tasks(settings: Settings, store: Store, stop_event: threading.Event) -> None:
    """Run until `stop_event` is set. Any number of processes may do so, one loop in each."""
    sender = Sender(AddressGuard(settings.webhook_allow), settings.webhook_timeout_s, stop_event)
    courier = Courier(store.outbox, sender)
    wake = threading.Event()

    def deliver(ticket: Ticket) -> None:
        try:
            courier.deliver(ticket)
        except Exception:
            log.exception("Delivery %d broke off, and will fall due again", ticket.delivery)
        wake.set()  # Its receiver has room for another.

    next_sweep = 0.0
    with Broker(settings.redis_url, deliver, threads=IN_FLIGHT) as broker:
        while not stop_event.is_set():
            wake.clear()
            try:
                due = store.outbox.hand_out(in_flight=IN_FLIGHT, per_receiver=IN_FLIGHT_PER_RECEIVER, valid_s=TICKET_S)
                for ticket in due:
                    broker.dispatch(ticket)
                if time.monotonic() >= next_sweep:
                    if released := store.queue.release_dead_leases():
                        log.warning("Gave back %d items whose worker has gone silent", released)
                    if store.ingest.purge_abandoned():
                        let_others_write()
                        continue
                    next_sweep = time.monotonic() + SWEEP_S
            except StoreUnavailable as error:
                log.warning("Waiting for the database: %s", error.__cause__)
                stop_event.wait(SWEEP_S)
            wake.wait(SCAN_S)

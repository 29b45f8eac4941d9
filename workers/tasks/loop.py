"""The task loop: it finds the deliveries and sweeps that are due, and keeps no state outside the store."""

import logging
import threading
from contextvars import Context

from slackwater.core.addresses import AddressGuard
from slackwater.core.settings import Settings
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import DeliveryLease
from slackwater.workers.tasks.broker import Broker
from slackwater.workers.tasks.delivery import WebhookDeliverer
from slackwater.workers.tasks.sender import Sender
from slackwater.workers.tasks.sweeps import Sweeper

log = logging.getLogger(__name__)

SCAN_S = 0.25
RECONNECT_S = 1.0
# A lease that no task has used after this long was lost in the broker.
DISPATCH_LEASE_S = 3.0
IN_FLIGHT = 256
"""Attempts at once, over all tasks processes. One account can have half of them."""
IN_FLIGHT_PER_RECEIVER = 8


def run_tasks(settings: Settings, store: Store, stop_event: threading.Event) -> None:
    """Run until `stop_event` is set. Any number of processes may do so, one loop in each."""
    sender = Sender(AddressGuard(settings.webhook_allow), settings.webhook_timeout_s, stop_event)
    deliverer = WebhookDeliverer(store.outbox, sender)
    wake = threading.Event()

    def deliver(lease: DeliveryLease) -> None:
        try:
            Context().run(deliverer.deliver, lease)  # Its request id must not stay with the pool's thread.
        except Exception:
            log.exception("Delivery %d failed unexpectedly and will be retried", lease.delivery)
        wake.set()  # Its receiver has room for another.

    sweeper = Sweeper(store, settings)
    with Broker(settings.redis_url, deliver, threads=IN_FLIGHT) as broker:
        while not stop_event.is_set():
            wake.clear()
            try:
                due = store.outbox.hand_out(
                    in_flight=IN_FLIGHT, per_receiver=IN_FLIGHT_PER_RECEIVER, valid_s=DISPATCH_LEASE_S
                )
                for lease in due:
                    broker.dispatch(lease)
                if sweeper.tick():
                    continue
            except StoreUnavailable as error:
                log.warning("Waiting for the database: %s", error.__cause__)
                stop_event.wait(RECONNECT_S)
                sweeper.store_was_down()
            wake.wait(SCAN_S)

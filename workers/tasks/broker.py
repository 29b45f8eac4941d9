"""Celery: carries a delivery's lease from the task loop to a thread that sends the webhook.

A message is only a hint. Its lease works once, so a repeat is harmless, and the store notices a loss.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import Celery
from celery.worker import state
from kombu.exceptions import OperationalError
from redis import RedisError

from slackwater.store.redis_url import RedisAddress
from slackwater.store.types import DeliveryLease

log = logging.getLogger(__name__)

# After the broker fails or loses a message, deliveries go around it for this long.
BYPASS_S = 10.0
_STOP_WAIT_S = 5.0
_WAKE_UP = DeliveryLease(delivery=0, token=0)


class Broker:
    """Celery's current app and its stop flag are global, so a process runs one of these at a time."""

    def __init__(self, redis_url: str | None, deliver: Callable[[DeliveryLease], None], *, threads: int) -> None:
        def deliver_webhook(delivery: int, token: int) -> None:
            if (lease := DeliveryLease(delivery, token)) != _WAKE_UP:
                deliver(lease)

        self._app = _create_app(redis_url)
        self._task = self._app.task(deliver_webhook, name="slackwater.deliver_webhook", shared=False)
        self._worker = self._app.WorkController(
            pool_cls="threads",
            concurrency=threads,
            use_eventloop=False,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        self._thread = threading.Thread(target=self._worker.start, name="celery", daemon=True)
        self._deliver = deliver
        self._bypass = ThreadPoolExecutor(threads, thread_name_prefix="delivery")
        self._bypass_until = 0.0

    def dispatch(self, lease: DeliveryLease) -> None:
        if lease.overdue:
            self._start_bypass("lost a message")
        if not self._publish(lease):
            self._bypass.submit(self._deliver, lease)

    def __enter__(self) -> "Broker":
        state.should_stop = None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        state.should_stop = 0  # The exit code; Celery's own signal handlers stop a worker this way.
        # The worker waits up to 2 s for a message before it reads the flag, and once more after.
        for _wait in range(2):
            self._publish(_WAKE_UP)
        self._bypass.shutdown(cancel_futures=True)
        self._thread.join(_STOP_WAIT_S)
        self._app.close()

    def _publish(self, lease: DeliveryLease) -> bool:
        if time.monotonic() < self._bypass_until:
            return False
        try:
            self._task.apply_async((lease.delivery, lease.token))
        except (OperationalError, RedisError) as error:
            self._start_bypass(f"refused a message ({error})")
            return False
        return True

    def _start_bypass(self, reason: str) -> None:
        if time.monotonic() >= self._bypass_until:
            log.warning("The broker %s; delivering webhooks without it for %.0f s", reason, BYPASS_S)
        self._bypass_until = time.monotonic() + BYPASS_S


def _create_app(redis_url: str | None) -> Celery:
    address = RedisAddress.parse(redis_url) if redis_url else None
    if address is None:
        # The memory transport polls its queue: this interval is both its latency and its cost when idle.
        url, queue, options = "memory://localhost/", f"slackwater-{uuid.uuid4().hex}", {"polling_interval": 0.1}
    else:
        url = address.kombu_url
        queue, options = "slackwater", {"socket_connect_timeout": 1, "socket_timeout": 3, "max_retries": 0}
    app = Celery("slackwater", fixups=[])
    app.conf.update(
        # Unlike `broker_url`, these two are not overridden by another program's CELERY_BROKER_URL.
        broker_read_url=url,
        broker_write_url=url,
        broker_use_ssl=address.tls if address else None,
        broker_transport_options=options,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue=queue,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,
    )
    app.set_default()  # Pool threads look tasks up in the default app.
    return app

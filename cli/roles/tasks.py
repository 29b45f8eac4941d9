"""The tasks: webhook deliveries, dead leases and retention."""

import signal
import threading

from slackwater.cli.child import SendToParent
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.workers.tasks import run_tasks


def run(report: SendToParent, settings: Settings) -> None:
    stop = threading.Event()
    # A handler runs on the main thread, which may be holding the event's lock just then.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    with Store(settings.store_url, settings.redis_url) as store:
        report("ready")
        run_tasks(settings, store, stop)

"""The loader of on-demand models. Their workers are its children."""

import os
import signal
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from slackwater.cli.child import Child, SendToParent
from slackwater.cli.on_demand.device import Device
from slackwater.cli.on_demand.loader import Loader
from slackwater.cli.on_demand.offers import Offers
from slackwater.cli.replicas import on_demand_share
from slackwater.cli.roles import DRAINED, Replica
from slackwater.core.settings import Settings
from slackwater.store import Store


def run(
    report: SendToParent,
    settings: Settings,
    replicas: Sequence[Replica],
    checkpoints: Mapping[str, bytes],
    starting: Collection[str],
) -> None:
    stop, supervisor_pid = threading.Event(), os.getppid()
    # A handler runs on the main thread, which may be holding the event's lock just then.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    # Children inherit this. When the host runs out of memory, Linux then kills them before an always-on engine.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    def start_worker(replica: Replica, checkpoint: bytes) -> Child:
        return Child("worker", settings, replica, checkpoint, supervisor_pid)

    def download(model: str) -> Child:
        return Child("download", settings, model, on_demand_share(settings))

    with Store(settings.store_url, settings.redis_url) as store:
        offers = Offers(store, checkpoints, settings.always_on, download)
        devices = [Device(settings, replica, start_worker) for replica in replicas]
        Loader(settings, store, offers, devices, starting).run(stop, lambda: report("ready"))
    report(DRAINED)

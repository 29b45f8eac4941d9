"""A worker over a server that somebody else runs."""

import asyncio
import gc
import logging
import signal
from dataclasses import replace

import uvloop

from slackwater.cli.child import SendToParent
from slackwater.cli.roles import DRAINED, Replica
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from slackwater.store import Store
from slackwater.workers.backends.attached.backend import AttachedBackend
from slackwater.workers.backends.attached.host import HostProbe
from slackwater.workers.backends.shared_slots import SharedSlots
from slackwater.workers.main import run_worker

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, replica: Replica, supervisor_pid: int) -> None:
    uvloop.run(_work(report, replace(settings, worker_port=replica.port), replica, supervisor_pid))
    report(DRAINED)


async def _work(report: SendToParent, settings: Settings, replica: Replica, supervisor_pid: int) -> None:
    def on_ready() -> None:
        gc.freeze()
        log.info(
            "Worker %s is ready, on %s. `slackwater doctor` says which promises hold there.",
            replica.name,
            backend.info.kind,
        )
        report("ready")

    assert replica.attachment is not None, "only an attached replica has this role"
    async with AttachedBackend.connect(replica.attachment, settings) as backend:
        probe = HostProbe(replica.attachment, settings, supervisor_pid, lambda: backend.status().busy_s)
        backend.device, drain = probe.device, asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        with Store(settings.store_url, settings.redis_url) as store:
            shared = SharedSlots(backend, backend.info.slots or settings.slots or DEFAULT_SLOTS)
            await run_worker(settings, replica.name, store, shared, probe, drain, on_ready)

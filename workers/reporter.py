"""Tells the store, for the dashboard, what this replica is doing and where its device's time goes."""

import asyncio
import socket
import time
from contextlib import suppress
from typing import NoReturn

from slackwater.core.activity import Activity, Snapshot
from slackwater.core.requests import Tier
from slackwater.store import Store, StoreUnavailable
from slackwater.store.types import Worker
from slackwater.workers.backends.interface import Backend
from slackwater.workers.gate.async_probe import AsyncProbe
from slackwater.workers.gate.policy import Gate
from slackwater.workers.puller import Puller
from slackwater.workers.server import WorkerApp

REPORT_S = 2.0


async def report(
    store: Store,
    worker: Worker,
    backend: Backend,
    gate: Gate,
    probe: AsyncProbe,
    puller: Puller,
    app: WorkerApp,
    expert_parallel: bool,
) -> NoReturn:
    """A report that fails while the store is down is dropped, and shows as a gap in the dashboard."""
    device = worker.device.uuid or socket.gethostname()

    def so_far() -> Activity:
        status = backend.status()
        return Activity(
            seconds=time.monotonic(),
            sync_s=status.sync_s,
            queued_s=status.queued_s,
            probed_s=gate.probed_s,
            others_s=gate.others_s,
            utilized_s=gate.utilized_s,
            items=puller.finished_items,
            queued_tokens=status.queued_tokens + status.flex_tokens - status.recomputed_tokens,
            work=puller.finished_work,
        )

    before = so_far()
    while True:
        await asyncio.sleep(REPORT_S)
        memory = await probe.memory()
        now, status = so_far(), backend.status()
        activity, before = now.since(before), now
        snapshot = Snapshot(
            device_label=backend.device.label,
            device_product=backend.device.product,
            memory_used=memory[0] if memory else None,
            memory_total=memory[1] if memory else None,
            kv_tokens=status.kv_tokens,
            kv_in_use=status.kv_in_use,
            cache_hit_rate=status.usage.cached_tokens / status.usage.prompt_tokens
            if status.usage.prompt_tokens
            else None,
            others=activity.others_s / activity.probed_s if activity.probed_s else None,
            sync_requests=app.requests[Tier.SYNC],
            flex_requests=app.requests[Tier.FLEX],
            sync_share=activity.sync_s / activity.seconds,
            stuck=status.stuck,
            unreachable=status.unreachable,
            sm_activity=gate.reading.sm_activity if gate.reading else None,
            ranks=status.ranks,
            expert_parallel=expert_parallel and bool(status.ranks),
            transfers=status.transfers,
            target_estimates=status.target_estimates,
            preemption=status.preemption,
        )
        timings = list(app.timings)
        app.timings.clear()
        with suppress(StoreUnavailable):
            await asyncio.to_thread(store.history.record, worker, device, snapshot, activity, timings)

"""One worker: a backend, answering the gateway and pulling queued work."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from slackwater.core.addresses import http_url
from slackwater.core.errors import SlackwaterError
from slackwater.core.on_demand import WorkerUse
from slackwater.core.requests import Tier
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.workers.backends.interface import Backend
from slackwater.workers.controls import BackendControls
from slackwater.workers.gate.async_probe import AsyncProbe
from slackwater.workers.gate.policy import Gate, Probe
from slackwater.workers.puller import Puller
from slackwater.workers.reporter import report
from slackwater.workers.server import WorkerApp, listening

log = logging.getLogger(__name__)

USE_EVERY_S = 0.1


class EngineDied(SlackwaterError):
    pass


async def run_worker(
    settings: Settings,
    name: str,
    store: Store,
    backend: Backend,
    probe: Probe,
    drain: asyncio.Event,
    on_ready: Callable[[], None],
    on_use: Callable[[WorkerUse], None] | None = None,
) -> None:
    """Work until drained, or raise `EngineDied`. Either way, the items that it held are back in the queue.

    `drain` is set by the caller, or here when the store says so. `name` outlives a restart, so that the next worker
    takes over this one's items without waiting for the lease, and gets its sessions. `on_use` is for the loader
    of an on-demand model, and is called in a thread.
    """
    model, host = backend.model, settings.worker_host or "127.0.0.1"
    puller: Puller | None = None
    accepted_calls = 0

    def beside_queue() -> bool | None:
        """The server asks this once for each call that it accepts."""
        nonlocal accepted_calls
        accepted_calls += 1
        if puller is None or controls.gate_closed:
            return None
        return not controls.effective.paused and (puller.has_items or app.requests[Tier.FLEX] > 0)

    def use() -> WorkerUse:
        assert puller is not None, "it is reported only once the worker is ready"
        calls, tokens = app.requests, backend.status().queued_tokens
        return WorkerUse(
            calls[Tier.SYNC], calls[Tier.FLEX], puller.has_items, accepted_calls, puller.finished_items, tokens
        )

    token = await asyncio.to_thread(store.keys.internal_token)
    app: WorkerApp = WorkerApp(backend, token, settings.max_sync_requests, beside_queue)
    async with listening(app, host, settings.worker_port) as port:
        url = http_url(settings.advertise_host or host, port)
        details = (name, model, url, backend.device, settings.lease_s, backend.slots, backend.status().role)
        worker = await asyncio.to_thread(store.workers.register, *details)
        requested = await asyncio.to_thread(store.catalogue.controls, model.name)
        gate = Gate(time.monotonic, model.name)
        controls = BackendControls(backend, gate, requested)
        puller = Puller(store, worker, backend, controls, drain.set)
        with _doorbell(store, model.name, puller.ring), closing(AsyncProbe(probe)) as async_probe:
            on_ready()
            pulling, gating = (
                asyncio.create_task(puller.run()),
                asyncio.create_task(controls.follow_gate(async_probe, puller.ring)),
            )
            reporting = asyncio.create_task(
                report(store, worker, backend, gate, async_probe, puller, app, settings.expert_parallel)
            )
            death = asyncio.create_task(backend.died())
            drained = asyncio.create_task(_drained(drain, puller, app, settings.drain_s))
            helpers = [gating, reporting, death, drained]
            if on_use:
                helpers.append(asyncio.create_task(_report_use(use, on_use)))
            done, _ = await asyncio.wait([pulling, *helpers], return_when=asyncio.FIRST_COMPLETED)
            puller.stop(engine_died=death in done)
            for task in helpers:
                task.cancel()
            await pulling
            for task in done:
                task.result()
            if not drain.is_set():
                raise EngineDied(f"The engine of {model.name} died.")


async def _report_use(use: Callable[[], WorkerUse], on_use: Callable[[WorkerUse], None]) -> None:
    reported = WorkerUse()
    while True:
        await asyncio.sleep(USE_EVERY_S)
        if (latest := use()) != reported:
            await asyncio.to_thread(on_use, reported := latest)


async def _drained(asked: asyncio.Event, puller: Puller, app: WorkerApp, timeout_s: float) -> None:
    await asked.wait()
    puller.drain()
    try:
        await asyncio.wait_for(app.drain(), timeout_s)
    except TimeoutError:
        log.warning("Sync requests that were still running after %g s of draining are cut off.", timeout_s)


@contextmanager
def _doorbell(store: Store, model: str, on_ring: Callable[[], None]) -> Iterator[None]:
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def ring() -> None:
        loop.call_soon_threadsafe(on_ring)

    thread = threading.Thread(target=store.doorbell.watch, args=(model, ring, stop), name="doorbell", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(timeout=1)

"""One worker: a backend, answering the gateway and pulling queued work."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.workers.backend import Backend
from slackwater.workers.gate.policy import Gate, Probe
from slackwater.workers.puller import Puller
from slackwater.workers.server import WorkerApp, listening
from slackwater.workers.steering import Steering


class EngineDied(SlackwaterError):
    pass


async def run_worker(
    settings: Settings, store: Store, backend: Backend, probe: Probe, stop: asyncio.Event, on_ready: Callable[[], None]
) -> None:
    """Work until `stop` is set, or raise `EngineDied`. Either way, the items that it held are back in the queue."""
    model = backend.model
    token = await asyncio.to_thread(store.keys.internal_token)
    async with listening(WorkerApp(backend, token, settings.max_sync_requests)) as url:
        # The name outlives a restart, so the new worker takes over the old one's items without waiting for the lease.
        name = f"{socket.gethostname()}:{settings.data_dir}:{model.name}"
        worker = await asyncio.to_thread(store.workers.register, name, model, url, backend.device, settings.lease_s)
        controls = await asyncio.to_thread(store.catalogue.controls, model.name)
        steering = Steering(backend, Gate(probe, time.monotonic, model.name), controls)
        puller = Puller(store, worker, backend, steering)
        with _doorbell(store, model.name, puller.ring):
            on_ready()
            pulling, gating = asyncio.create_task(puller.run()), asyncio.create_task(steering.follow_gate(puller.ring))
            death, stopped = asyncio.create_task(backend.died()), asyncio.create_task(stop.wait())
            done, _ = await asyncio.wait([pulling, gating, death, stopped], return_when=asyncio.FIRST_COMPLETED)
            puller.stop(engine_died=death in done)
            for task in (gating, death, stopped):
                task.cancel()
            await pulling
            if gating in done:
                gating.result()
            if stopped not in done:
                raise EngineDied(f"The engine of {model.name} died.")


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

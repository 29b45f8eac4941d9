"""The state of one gateway process, and the background tasks that refresh it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from anyio import CapacityLimiter

from slackwater.app.admission import Admission
from slackwater.app.batches.pacing import Pacer
from slackwater.app.batches.validator import BatchValidator
from slackwater.app.budget import ByteBudget
from slackwater.app.directory import Directory
from slackwater.app.keys import KeyCache
from slackwater.app.metrics import Metrics
from slackwater.app.sync.cold_start import ColdStarts
from slackwater.app.sync.dispatch import Dispatcher, worker_client
from slackwater.app.sync.handler import SyncHandler
from slackwater.app.sync.meter import UsageMeter
from slackwater.app.sync.rate_limits import RateLimiter
from slackwater.app.sync.replicas import ReplicaTracker
from slackwater.app.threads import AccountThreads
from slackwater.core.addresses import AddressGuard
from slackwater.core.settings import Settings
from slackwater.protocol.common.limits import MB
from slackwater.store import Store, StoreUnavailable
from slackwater.store.accounts.rates import TokenBuckets

log = logging.getLogger(__name__)

_DIRECTORY_EVERY_S = 1.0
_USAGE_EVERY_S = 2.0
_KEYS_EVERY_S = 1.5
"""With the read itself, a change to a key reaches every gateway within 2 s."""
TAKE_OVER_EVERY_S = 10.0
_PRUNE_EVERY_S = 60.0
_SCHEMA_THREADS = 32


@dataclass(frozen=True, slots=True)
class Gateway:
    settings: Settings
    store: Store
    guard: AddressGuard
    keys: KeyCache
    directory: Directory
    sync: SyncHandler
    pacer: Pacer
    threads: AccountThreads
    budget: ByteBudget
    admission: Admission
    validator: BatchValidator


@asynccontextmanager
async def running(settings: Settings, store: Store, guard: AddressGuard) -> AsyncIterator[Gateway]:
    keys, directory, meter = KeyCache(store), Directory(store), UsageMeter(store)
    replicas, buckets = ReplicaTracker(directory), TokenBuckets(settings.redis_url)
    await directory.refresh()
    await keys.refresh()
    with closing(worker_client(await asyncio.to_thread(store.keys.internal_token))) as client:
        dispatcher = Dispatcher(client, directory, replicas, ColdStarts(settings, store, directory))
        sync = SyncHandler(RateLimiter(buckets, settings), dispatcher, meter, Metrics(store), directory)
        pacer = Pacer(lambda: replicas.cpu_calls > 0)
        threads, budget = AccountThreads(), ByteBudget(settings.buffer_mb * MB)
        image_guard = guard if settings.image_urls == "remote" else None
        admission = Admission(image_guard, CapacityLimiter(_SCHEMA_THREADS), settings.sampling_defaults == "model")
        validator = BatchValidator(settings, store, admission, pacer)
        background_tasks = [
            asyncio.create_task(_every(TAKE_OVER_EVERY_S, validator.take_over)),
            asyncio.create_task(_every(_DIRECTORY_EVERY_S, directory.refresh)),
            asyncio.create_task(_every(_USAGE_EVERY_S, meter.flush)),
            asyncio.create_task(_every(_KEYS_EVERY_S, keys.refresh)),
            asyncio.create_task(_every(_PRUNE_EVERY_S, replicas.prune)),
        ]
        try:
            yield Gateway(settings, store, guard, keys, directory, sync, pacer, threads, budget, admission, validator)
        finally:
            for task in background_tasks:
                task.cancel()
            await validator.close()
            await sync.close()
            await meter.flush()
            await buckets.close()


async def _every(period_s: float, task: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(period_s)
        try:
            await task()
        except StoreUnavailable:
            continue
        except Exception:
            log.exception("A background task failed, and will run again.")

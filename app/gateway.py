"""What one gateway process holds, and the background work that keeps it fresh."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from anyio import CapacityLimiter

from slackwater.app.admission import Admission
from slackwater.app.directory import Directory
from slackwater.app.dispatch import Dispatcher, worker_session
from slackwater.app.keys import KeyCache
from slackwater.app.limits import Limiter
from slackwater.app.meter import Meter
from slackwater.app.metrics import Metrics
from slackwater.app.pacing import Pacer
from slackwater.app.replicas import Replicas
from slackwater.app.sync import SyncPath
from slackwater.app.validator import Validator
from slackwater.core.addresses import AddressGuard
from slackwater.core.settings import Settings
from slackwater.store import Store, StoreUnavailable
from slackwater.store.rates import Buckets

log = logging.getLogger(__name__)

_DIRECTORY_EVERY_S = 1.0
_USAGE_EVERY_S = 2.0
_KEYS_EVERY_S = 2.0
TAKE_OVER_EVERY_S = 10.0
_FORGET_EVERY_S = 60.0
_BULK_THREADS, _PARSE_THREADS = 8, 32


@dataclass(frozen=True, slots=True)
class Gateway:
    settings: Settings
    store: Store
    guard: AddressGuard
    keys: KeyCache
    directory: Directory
    sync: SyncPath
    pacer: Pacer
    bulk_threads: CapacityLimiter
    """Paced work holds its thread for long, so it has threads of its own and a poll never waits behind it."""
    parse_threads: CapacityLimiter
    """Nor does a long sync prompt wait behind threads that wait for a database that is down."""
    admission: Admission
    validator: Validator


@asynccontextmanager
async def running(settings: Settings, store: Store, guard: AddressGuard) -> AsyncIterator[Gateway]:
    keys, directory, meter = KeyCache(store), Directory(store), Meter(store)
    replicas, buckets = Replicas(directory), Buckets(settings.redis_url)
    await directory.refresh()
    await keys.refresh()
    async with worker_session(await asyncio.to_thread(store.keys.internal_token)) as session:
        sync = SyncPath(Limiter(buckets, settings), Dispatcher(session, directory, replicas), meter, Metrics(store))
        pacer = Pacer(lambda: replicas.cpu_calls > 0)
        threads = CapacityLimiter(_BULK_THREADS), CapacityLimiter(_PARSE_THREADS)
        admission = Admission(guard if settings.image_urls == "remote" else None, threads[1])
        validator = Validator(settings, store, admission, pacer)
        chores = [
            asyncio.create_task(_every(TAKE_OVER_EVERY_S, validator.take_over)),
            asyncio.create_task(_every(_DIRECTORY_EVERY_S, directory.refresh)),
            asyncio.create_task(_every(_USAGE_EVERY_S, meter.flush)),
            asyncio.create_task(_every(_KEYS_EVERY_S, keys.refresh)),
            asyncio.create_task(_every(_FORGET_EVERY_S, replicas.forget_departed)),
        ]
        try:
            yield Gateway(settings, store, guard, keys, directory, sync, pacer, *threads, admission, validator)
        finally:
            for chore in chores:
                chore.cancel()
            await validator.close()
            await meter.flush()
            await buckets.close()


async def _every(period_s: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(period_s)
        try:
            await chore()
        except StoreUnavailable:
            continue
        except Exception:
            log.exception("A background chore failed, and will run again.")

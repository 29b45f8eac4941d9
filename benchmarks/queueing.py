"""The queue with no inference under it: beside its peers, at great depth, and in small batches.

python -m benchmarks.queueing [throughput depth small_postgresql small_sqlite]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.servers import HERE, PEERS, record
from slackwater.cli.bench.target import words
from slackwater.core.models import Controls
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.workers.heartbeat import HEARTBEAT_S
from tests.fleet.processes import ADMIN_KEY, AI, Fleet, Member
from tests.store import support
from tests.support.services import Postgres, Redis, wait_for

PAYLOAD_BYTES, ROUNDS, ITEMS = 1000, 3, 50_000
SLOTS, BATCH = 512, 5000
PEER_SETTINGS = {"celery": (4, 256), "pgqueuer": (100, 1000)}
PEER_JOBS = {"celery": 5000, "pgqueuer": ITEMS}
DEEP, CLAIM = 1_000_000, 16
SMALL_BATCHES, AGENTS = 10_000, 4


class DurablePostgres(Postgres):
    def command(self) -> list[Any]:
        return [argument for argument in super().command() if argument != "-F"]


class Site:
    """A gateway, a tasks process and two workers that do no work."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.gateway = fleet, fleet.gateway()
        self.workers = [fleet.worker("benchmarks.no_work", slots=SLOTS) for _ in range(2)]
        fleet.tasks()
        fleet.wait()

    def call(self, method: str, path: str, key: str = ADMIN_KEY, body: bytes | None = None) -> Any:
        url, headers = f"{self.gateway.url}{AI}/{path}", {"authorization": f"Bearer {key}"}
        return self.fleet.http.request(method, url, content=body, headers=headers).raise_for_status().json()["result"]

    def submit(self, body: bytes, key: str = ADMIN_KEY) -> str:
        return str(self.call("POST", "run/m?queueRequest=true", key, body)["request_id"])

    def ended_at(self, batch: str, key: str = ADMIN_KEY) -> float:
        while (info := self.call("GET", f"batches/{batch}", key))["status"] in ("queued", "running"):
            time.sleep(0.1)
        assert info["progress"]["succeeded"] == info["progress"]["total"], info
        return datetime.fromisoformat(info["ended_at"]).timestamp()


@contextmanager
def site(url: str, redis: Redis | None) -> Iterator[Site]:
    settings = {"database_url": url} | ({"redis_url": redis.url} if redis else {})
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), **settings) as fleet:
        yield Site(fleet)


def body(items: int, size: int = PAYLOAD_BYTES) -> bytes:
    return json.dumps({"requests": [{"prompt": words(size // 3, item)[:size]} for item in range(items)]}).encode()


def throughput(postgres: Postgres, redis: Redis) -> dict[str, Any]:
    """Items per second, from before the first submit over HTTP until the last result is stored."""
    rates, batch = defaultdict(list), body(BATCH)
    for _ in range(ROUNDS):
        with postgres.database() as url, site(url, redis) as ours:
            ours.ended_at(ours.submit(body(1000)))
            started = time.time()
            batches = [ours.submit(batch) for _ in range(ITEMS // BATCH)]
            rates["slackwater"].append(ITEMS / (max(map(ours.ended_at, batches)) - started))
        for peer, setting in ((peer, setting) for peer, tried in PEER_SETTINGS.items() for setting in tried):
            with postgres.database() as url:
                arguments = [peer, redis.url if peer == "celery" else url, PEER_JOBS[peer], PAYLOAD_BYTES, setting]
                command = [PEERS / "venv/bin/python", HERE / "queue_peers.py", *map(str, arguments)]
                seconds = float(subprocess.check_output(command).splitlines()[0])
                rates[f"{peer} at {setting}"].append(PEER_JOBS[peer] / seconds)
        print({name: round(values[-1]) for name, values in rates.items()}, flush=True)
    return {
        name: {"per_s": median(values), "slackwater_over_this": median(map(truediv, rates["slackwater"], values))}
        for name, values in rates.items()
    }


def small_postgresql(postgres: Postgres, redis: Redis) -> dict[str, Any]:
    with postgres.database() as url:
        return small_over_large(url, redis)


def small_sqlite(*_: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return small_over_large(f"sqlite:///{folder}/slackwater.db", None)


def small_over_large(url: str, redis: Redis | None) -> dict[str, Any]:
    """The same number of items as one-item batches, and before and after that as large ones."""
    one, batch = body(1), body(BATCH)
    with site(url, redis) as ours, Store(url) as store:
        ours.ended_at(ours.submit(body(1000)))
        large_bodies = [batch] * (SMALL_BATCHES // BATCH)
        before, small, after = [
            submit_then_run(ours, store, each) for each in (large_bodies, [one] * SMALL_BATCHES, large_bodies)
        ]
    large = {name: (before[name] + after[name]) / 2 for name in small}
    return {"small": small, "large": large, "small_over_large": {name: small[name] / large[name] for name in small}}


def submit_then_run(ours: Site, store: Store, bodies: list[bytes]) -> dict[str, float]:
    """Items per second: submitted over HTTP while the model is paused, then from the first claim to the last result."""
    store.catalogue.set_controls("m", Controls(paused=True))
    time.sleep(3 * HEARTBEAT_S)
    started = time.time()
    with ThreadPoolExecutor(AGENTS) as agents:
        submitted = list(agents.map(ours.submit, bodies))
    submit_s = time.time() - started
    store.catalogue.set_controls("m", Controls())
    ours.ended_at(submitted[-1])
    wait_for(lambda: not store.overview.backlogs())
    batches = store.batches.list(store.keys.set_admin(ADMIN_KEY).account, limit=len(bodies))
    assert sum(batch.succeeded for batch in batches) == SMALL_BATCHES
    assert min(batch.started_at for batch in batches) > started + submit_s, "a worker claimed while it was paused"
    run_s = max(batch.ended_at for batch in batches) - min(batch.started_at for batch in batches)
    return {
        "submitted_per_s": SMALL_BATCHES / submit_s,
        "run_per_s": SMALL_BATCHES / run_s,
        "submitted_and_run_per_s": SMALL_BATCHES / (submit_s + run_s),
    }


def depth(postgres: Postgres, redis: Redis) -> dict[str, Any]:
    with postgres.database() as shallow_url, postgres.database() as deep_url:
        with (
            Store.open(Settings(database_url=shallow_url)) as shallow,
            Store.open(Settings(database_url=deep_url)) as deep,
        ):
            figures = {"claim_ms": claim_ms({1000: shallow, DEEP: deep})}
            small_key = deep.keys.create("small")[1]
        with site(shallow_url, redis) as ours:
            figures["worker_mb_after_1000"] = drain_a_while(ours)
        with site(deep_url, redis) as ours:
            return figures | beside_a_million(ours, small_key)


def claim_ms(stores: dict[int, Store]) -> dict[int, float]:
    """The two take turns. Each claim is completed, and the shallow queue is topped up to its depth."""
    rigs = {size: (store, store.keys.set_admin(ADMIN_KEY), support.new_worker(store)) for size, store in stores.items()}
    for size, (store, key, _) in rigs.items():
        for _ in range(10):
            support.submit(store, key, size // 10)
    times = defaultdict(list)
    for turn in range(1, 301):
        for size, (store, key, worker) in rigs.items():
            started = time.perf_counter()
            claimed = store.queue.claim(worker, CLAIM)
            times[size].append(1000 * (time.perf_counter() - started))
            assert len(support.finish(store, claimed)) == CLAIM
            if turn % 6 == 0 and size < DEEP:
                support.submit(store, key, 6 * CLAIM)
    for store, _, worker in rigs.values():
        store.workers.deregister(worker)
    return {size: median(values) for size, values in times.items()}


def resident_mb(member: Member) -> int:
    return psutil.Process(member.process.pid).memory_info().rss >> 20


def drain_a_while(ours: Site) -> int:
    time.sleep(5)
    return max(map(resident_mb, ours.workers))


def beside_a_million(ours: Site, small_key: str) -> dict[str, Any]:
    """One item from another account, while the million run and while their account submits 100,000 more."""
    one, more, waits_ms, memory_mb = body(1), body(100_000, 100), [], []

    def unfinished() -> int:
        return sum(batch["progress"]["pending"] for batch in ours.call("GET", "batches")["batches"])

    with ThreadPoolExecutor(1) as big_account:
        submitting = big_account.submit(ours.submit, more)
        while unfinished() > 10_000:
            time.sleep(random.uniform(0.2, 0.6))
            sent = time.time()
            waits_ms.append(1000 * (ours.ended_at(ours.submit(one, small_key), small_key) - sent))
            memory_mb.append(max(map(resident_mb, ours.workers)))
        submitting.result()
    return {
        "single_item_ms": {"count": len(waits_ms), "median": median(waits_ms), "max": max(waits_ms)},
        "worker_mb_through_the_million": memory_mb[len(memory_mb) // 10 :: len(memory_mb) // 5],
    }


if __name__ == "__main__":
    checks, results = {check.__name__: check for check in (throughput, depth, small_postgresql, small_sqlite)}, {}
    with DurablePostgres() as postgres, Redis() as redis:
        for name in sys.argv[1:] or checks:
            results[name] = checks[name](postgres, redis)
            print(name, json.dumps(results[name], indent=1), flush=True)
    record("queueing", results)

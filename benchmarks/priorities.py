"""The queue's speed with 1,000,000 items in 10,000 batches of mixed priorities, against a commit without priorities.

python -m benchmarks.priorities [REVISION]

The earlier commit fills a PostgreSQL store. Today's code migrates a copy and gives its batches priorities. The two then
take turns at running fresh copies of their stores, and large batches in empty ones, each with its own code.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from operator import truediv
from statistics import median
from types import SimpleNamespace

from benchmarks import queueing
from benchmarks.revisions import Code, export, working_tree
from benchmarks.servers import record
from slackwater.core.settings import Settings
from slackwater.store import Store
from tests.store import support
from tests.support.services import Redis

BEFORE = "081213f"
BATCHES, BATCH_ITEMS, PRIORITIES = 10_000, 100, 10
ROUNDS, WARM_S, TIMED_S = 7, 2.0, 8.0


def fill(url: str, _: str) -> None:
    with Store.open(Settings(database_url=url)) as store:
        key = store.keys.set_admin(queueing.ADMIN_KEY)
        for _batch in range(BATCHES):
            support.submit(store, key, BATCH_ITEMS)


def mix_priorities(url: str, _: str) -> None:
    with Store.open(Settings(database_url=url)) as store:
        account, rng = store.keys.set_admin(queueing.ADMIN_KEY).account, random.Random(0)
        for batch in store.batches.list(account, limit=BATCHES):
            store.batches.set_priority(account, batch.id, rng.randrange(PRIORITIES))


def deep(url: str, redis_url: str) -> float:
    """Items per second, while a client polls one batch ten times a second."""
    with queueing.site(url, SimpleNamespace(url=redis_url)) as ours, Store(url) as store:
        (polled,) = ours.call("GET", "batches?limit=1")["batches"]
        time.sleep(WARM_S)
        before, began = store.overview.backlogs()["m"].items, time.monotonic()
        while time.monotonic() < began + TIMED_S:
            ours.call("GET", f"batches/{polled['request_id']}")
            time.sleep(0.1)
        return (before - store.overview.backlogs()["m"].items) / (time.monotonic() - began)


def large_batches(url: str, redis_url: str) -> float:
    """Items per second, as `benchmarks.queueing throughput` measures them."""
    batch = queueing.body(queueing.BATCH)
    with queueing.site(url, SimpleNamespace(url=redis_url)) as ours:
        ours.ended_at(ours.submit(queueing.body(1000)))
        started = time.time()
        batches = [ours.submit(batch) for _ in range(queueing.ITEMS // queueing.BATCH)]
        return queueing.ITEMS / (max(map(ours.ended_at, batches)) - started)


def run_with(code: Code, step: str, url: str, redis: Redis) -> float:
    """In the code's own folder, so that it also uses its own test support."""
    call = f"import runpy, sys; print(runpy.run_path({__file__!r})[{step!r}](*sys.argv[1:]) or 0)"
    command = [sys.executable, "-c", call, url, redis.url]
    return float(subprocess.check_output(command, cwd=code.tree, env=os.environ | code.environment).splitlines()[-1])


def main(revision: str = BEFORE) -> None:
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with queueing.DurablePostgres() as postgres, Redis() as redis, working_tree() as now, postgres.database() as old:
        run_with(before := export(revision), "fill", old, redis)
        with postgres.database(old.rpartition("/")[2]) as new:
            run_with(now, "mix_priorities", new, redis)
            for url in (old, new):
                with Store(url) as store, store.database.read() as connection:
                    connection.exec_driver_sql("VACUUM ANALYZE")
            for _ in range(ROUNDS):
                for name, code, url in (("before", before, old), ("now", now, new)):
                    with postgres.database(url.rpartition("/")[2]) as copy:
                        rates["deep"][name].append(run_with(code, "deep", copy, redis))
                    with postgres.database() as empty:
                        rates["large_batches"][name].append(run_with(code, "large_batches", empty, redis))
    results = {
        step: {**each, "now_over_before": median(map(truediv, each["now"], each["before"]))}
        for step, each in rates.items()
    }
    print(json.dumps(results, indent=1))
    record("priorities", results)


if __name__ == "__main__":
    main(*sys.argv[1:])

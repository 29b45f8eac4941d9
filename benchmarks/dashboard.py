"""The dashboard in headless Chromium: page loads over a million stored items, and what an open one costs live traffic.

python -m benchmarks.dashboard [loads tax tax_with_browser]
"""

import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from playwright.sync_api import Browser, Page

from benchmarks.operation import fresh, medians_ms
from benchmarks.queueing import DurablePostgres
from benchmarks.servers import record, slackwater
from slackwater.cli.bench import backlog
from slackwater.cli.bench.replay import with_backlog
from slackwater.core.activity import Activity
from slackwater.core.errors import Failure, Kind
from slackwater.core.settings import Settings
from slackwater.store import Store, tables
from slackwater.store.reporting.history import LATENCY_SLOT_S, MEASURES, SLOT_S
from slackwater.store.types import Webhook
from tests.fleet.processes import ADMIN_KEY, Fleet
from tests.store import support
from tests.support.browser import chromium

LOADS, ROUNDS, TURN_S = 3, 10, 6
PAGES = ["", "?minutes=1440", "batches", "batches?q=nothing", "batches?status=failed", "batches/{big}"]
PAGES += ["batches/{big}?only=failed", "workers", "models", "webhooks", "keys", "usage", "playground", "actions"]
# Resolves to the time since the navigation began, once the page has drawn its data.
DRAWN_MS = """new Promise((resolve) => {
    const drawn = () => document.querySelector("main[aria-busy=false]");
    const look = () => (drawn() ? resolve(performance.now()) : setTimeout(look, 2));
    look();
})"""


def fill(store: Store) -> str:
    """A million items, in one batch of 800,000 and 500 with webhooks; a backlog; a day's history."""
    keys, worker = [support.new_key(store, f"team {number}") for number in range(20)], support.new_worker(store)
    failure, answer = Failure(Kind.INTERNAL, "It failed."), support.answer("An answer.")
    big = support.submit(store, keys[0], 800_000)
    for number in range(500):
        while claimed := store.queue.claim(worker, 5000):
            store.queue.complete({item.lease: answer if item.lease.position % 50_000 else failure for item in claimed})
        support.submit(store, keys[number % 20], 400, webhook=Webhook("http://127.0.0.1:1/hook"))
    for key in keys:
        support.submit(store, key, 1000)
    store.queue.claim(worker, 64)
    now = int(store.history.now())
    slot = {
        "device": "GPU-0",
        "worker": worker.name,
        "model": worker.model,
        **Activity(10, 4, 5, 10, 0, 9, 9, 9)._asdict(),
    }
    bins = [
        {"model": worker.model, "measure": measure, "beside_queue": side, "bin": at, "requests": 3}
        for measure in MEASURES
        for side in (True, False)
        for at in range(-200, -140)
    ]
    with store.database.write() as connection:
        connection.execute(tables.activity.insert(), [slot | {"at": at} for at in range(now - 86400, now, SLOT_S)])
        connection.execute(
            tables.latencies.insert(),
            [row | {"at": at} for at in range(now - 86400, now, LATENCY_SLOT_S) for row in bins],
        )
    return big.id


def logged_in(browser: Browser, url: str, key: str) -> Page:
    page = browser.new_context().new_page()
    page.request.post(f"{url}/admin/session", headers={"authorization": f"Bearer {key}"})
    return page


def loads() -> dict[str, Any]:
    """Each is a whole load, of the document, its scripts and its data."""
    figures: dict[str, Any] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder, DurablePostgres() as postgres:
        for name, url in {"sqlite": f"sqlite:///{folder}/db", "postgresql": postgres.url("postgres")}.items():
            with Store.open(Settings(database_url=url)) as store:
                big = fill(store)
            with Fleet(Path(folder), database_url=url, log_format="text") as fleet, chromium() as browser:
                gateway = fleet.gateway().wait()
                page = logged_in(browser, gateway.url, ADMIN_KEY)
                for path in PAGES:
                    times_ms = []
                    for _ in range(LOADS):
                        page.goto("about:blank")
                        page.goto(f"{gateway.url}/dashboard#/{path.format(big=big)}", wait_until="commit")
                        times_ms.append(page.evaluate(DRAWN_MS))
                        assert page.locator("#trouble").is_hidden(), path
                    figures[name][path] = round(median(times_ms))
            print(name, figures[name], flush=True)
    return figures


def watch(url: str, key: str, until: float) -> None:
    """A browser on the server's own cores, at idle priority."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with chromium() as browser:
        page = logged_in(browser, url, key)
        while time.time() < until:
            page.goto(f"{url}/dashboard" if int(time.time() // TURN_S) % 2 else "about:blank")
            page.wait_for_timeout(1000 * (TURN_S - time.time() % TURN_S))


def poll(url: str, key: str, until: float) -> None:
    """The calls that the first screen makes, as often as it does: all that a browser elsewhere costs this machine."""
    with httpx.Client(base_url=url, trust_env=False) as client:
        client.post("/admin/session", headers={"authorization": f"Bearer {key}"}).raise_for_status()
        while (now := time.time()) < until:
            if int(now // TURN_S) % 2:
                client.get("/admin/overview").raise_for_status()
                if now % 4 < 2:
                    client.get("/admin/history?minutes=15").raise_for_status()
            time.sleep(2 - (time.time() - 1.5) % 2)


async def tax(operator: Callable[[str, str, float], None]) -> dict[str, Any]:
    """Live requests keep the device half busy beside a backlog, while the first screen is open and closed by turns."""
    answers = defaultdict(list)
    async with slackwater() as server:
        # The browser would close the gate, and so take the backlog away.
        await server.target.call("PATCH", f"/admin/models/{server.target.model}/controls", b'{"gate_close": 1}')

        async def ask() -> None:
            until = time.time() + (2 * ROUNDS + 1) * TURN_S
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                watching = pool.submit(operator, server.target.url, server.key, until)
                await asyncio.sleep(TURN_S)
                while (began := time.time()) < until:
                    answer = await server.target.stream(fresh(64), 12)
                    if began % TURN_S > 1:  # not while the page itself loads or unloads
                        answers["open" if int(began // TURN_S) % 2 else "closed"].append(answer)
                    await asyncio.sleep(answer.ended - answer.due)
                watching.result()

        await with_backlog(backlog.QueuedBacklog(server.target, "dashboard"), ask)
    opened, closed = medians_ms(answers["open"]), medians_ms(answers["closed"])
    ratios = {"first_token": opened[0] / closed[0], "per_token": opened[1] / closed[1]}
    return {"open_over_closed": ratios, "closed_ms": closed, "requests": len(answers["open"])}


if __name__ == "__main__":
    checks = {
        "loads": loads,
        "tax": lambda: asyncio.run(tax(poll)),
        "tax_with_browser": lambda: asyncio.run(tax(watch)),
    }
    results = {name: checks[name]() for name in sys.argv[1:] or checks}
    print(results)
    record("dashboard", results)

"""How Slackwater behaves as a service: at rest, under ingest, beside a neighbour, and over many requests.

python -m benchmarks.operation [idle repeat ingest neighbour memory]
"""

import asyncio
import itertools
import random
import secrets
import statistics
import subprocess
import sys
import time
from datetime import datetime
from typing import Any

from rich import print

from benchmarks.servers import CORES, Server, record, slackwater
from slackwater.cli.bench import backlog
from slackwater.cli.bench.replay import with_backlog
from slackwater.cli.bench.target import RequestTiming, words
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.models.checkpoint import fetch

KV_CACHE_MB = 512


def fresh(count: int) -> str:
    return words(count, secrets.token_hex())


def medians_ms(answers: list[RequestTiming]) -> tuple[float, float]:
    assert not any(answer.error for answer in answers)
    first_s, per_token_s = zip(*((answer.first_token_s, answer.per_token_s) for answer in answers), strict=True)
    return 1000 * statistics.median(first_s), 1000 * statistics.median(per_token_s)


async def finished(server: Server, batch_id: str, poll_s: float = 0.3) -> Any:
    while True:
        await asyncio.sleep(poll_s)
        if not (info := await backlog.batch_info(server.target, batch_id))["progress"]["pending"]:
            return info


async def idle(server: Server) -> dict[str, Any]:
    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    await asyncio.sleep(5)
    before = cpu_s()
    await asyncio.sleep(30)
    share = (cpu_s() - before) / 30
    # From before the submit is sent until its one-token answer is stored, which is later than its start.
    waits_ms = []
    for _ in range(30):
        await asyncio.sleep(random.uniform(0.1, 0.3))
        sent = time.time()
        info = await finished(server, await backlog.submit(server.target, [(fresh(1), 1)]))
        waits_ms.append(1000 * (datetime.fromisoformat(info["ended_at"]).timestamp() - sent))
    return {"percent_of_a_core": 100 * share, "submit_to_result_ms": [statistics.median(waits_ms), max(waits_ms)]}


async def repeat(server: Server) -> dict[str, Any]:
    pairs = [[await server.target.stream(prompt, 2) for _ in range(2)] for prompt in map(fresh, [2000] * 3)]
    cold_ms, warm_ms = (medians_ms(list(answers))[0] for answers in zip(*pairs, strict=True))
    return {"cold_ms": cold_ms, "repeated_ms": warm_ms, "times_sooner": cold_ms / warm_ms}


async def ingest(server: Server) -> dict[str, Any]:
    """Live requests keep the device half busy; each figure is of those that ran during the submit, or with none."""
    target = server.target
    body = await backlog.submit_body(itertools.islice(backlog.items(0), 100_000))

    async def live_until(done: asyncio.Future[Any]) -> list[RequestTiming]:
        answers = []
        while not done.done():
            answers.append(answer := await target.stream(fresh(64), 12))
            await asyncio.sleep(answer.ended - answer.due)
        return answers

    quiet, busy, submits_s = [], [], []
    for _ in range(3):
        quiet += await live_until(asyncio.ensure_future(asyncio.sleep(8)))
        started, submit = (
            time.monotonic(),
            asyncio.ensure_future(target.call("POST", backlog.submit_path(target), body)),
        )
        busy += await live_until(submit)
        submits_s.append(time.monotonic() - started)
        await backlog.cancel(target, submit.result()["result"]["request_id"])
        await asyncio.sleep(3)
    (first, per_token), (first_busy, per_token_busy) = medians_ms(quiet), medians_ms(busy)
    tax = {"first_token": first_busy / first, "per_token": per_token_busy / per_token}
    return {"sync_tax_p50": tax, "requests": len(busy), "body_mb": len(body) / 1e6, "submit_s": submits_s}


async def neighbour(server: Server) -> dict[str, Any]:
    """Judged by the engine's own use of the CPU, not by what the gate says."""
    engine = next(process for process in server.processes() if process.cmdline()[-1] == "engine")

    async def changes(seconds: float, working: bool) -> list[float]:
        started, moments = time.monotonic(), []
        while (now := time.monotonic()) - started < seconds:
            before = sum(engine.cpu_times()[:2])
            await asyncio.sleep(0.1)
            if (sum(engine.cpu_times()[:2]) - before > 0.015) != working:
                working = not working
                moments.append(now - started)
        return moments

    async def rounds() -> dict[str, Any]:
        pauses, resumes = [], []
        for _ in range(3):
            spin = [sys.executable, "-c", "import time\nend = time.time() + 15\nwhile time.time() < end: pass"]
            others = [subprocess.Popen(spin) for _ in range(CORES)]
            pauses.append(await changes(10, working=True))
            for other in others:
                other.kill()
                other.wait()
            resumes.append(await changes(8, working=False))
        return {"changes_after_start_s": pauses, "changes_after_end_s": resumes}

    return await with_backlog(backlog.QueuedBacklog(server.target, secrets.token_hex()), rounds)


async def memory(server: Server) -> dict[str, Any]:
    """Resident memory of all processes after each 2,000 requests, half of them sync, with the KV cache already full."""
    target = server.target
    await finished(server, await backlog.submit(target, [(fresh(250), 1) for _ in range(64)]))
    totals_mb = []
    for _ in range(6):
        batch_id = await backlog.submit(target, [(fresh(4), 2) for _ in range(1000)])
        for _ in range(20):
            medians_ms(await asyncio.gather(*(target.stream(fresh(4), 2) for _ in range(50))))
        await finished(server, batch_id)
        totals_mb.append(round(sum(process.memory_info().rss for process in server.processes()) / 2**20))
    budget_mb = fetch(FIRST_RUN_MODEL).config.weight_bytes / 2**20 + KV_CACHE_MB
    by_process = {process.cmdline()[-1]: process.memory_info().rss >> 20 for process in server.processes()[1:]}
    return {"totals_mb": totals_mb, "over_weights_and_kv_mb": max(totals_mb) - budget_mb, "by_process": by_process}


async def main(names: list[str]) -> None:
    checks = {check.__name__: check for check in (idle, repeat, memory, neighbour, ingest)}
    results = {}
    async with slackwater("--kv-cache-mb", KV_CACHE_MB) as server:
        for name in names or checks:
            results[name] = await checks[name](server)
            print(name, results[name])
    record("operation", results)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))

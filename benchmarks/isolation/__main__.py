"""Account B's latency, queued rate and webhook, and the gateway's memory, while account A misbehaves.

python -m benchmarks.isolation [--only NAME]...
"""

import argparse
import asyncio
import multiprocessing
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.isolation import mock, neighbour
from benchmarks.isolation.account import Account, Failed
from benchmarks.isolation.bystander import Bystander, Figures
from benchmarks.isolation.memory import GatewayMemory
from benchmarks.isolation.report import HEADER, MAX_KEPT_MB, Row
from benchmarks.isolation.scenarios import PLACES, SCENARIOS, Scenario
from benchmarks.revisions import ROOT
from benchmarks.servers import Server, record, serve
from slackwater.cli.bench.target import Target
from slackwater.core.settings import FIRST_RUN_MODEL
from tests.support.services import Receiver
from tests.support.serving import SLACKWATER

NATIVE_SLOTS = 32
MOCK_HANG_S = 3
_FALL_S = 5.0
"""How long the gateway's memory is given to fall."""
_A_S = 150.0


@dataclass
class Site:
    server: Server
    admin: Account
    b: Bystander
    mock_url: str | None
    alone: Figures | None = None


async def _new_key(admin: Account, account: str, **rules: object) -> str:
    return (await admin.call("POST", "/admin/keys", {"account": account, **rules})).json()["secret"]


@asynccontextmanager
async def _site(backend: str) -> AsyncIterator[Site]:
    async with AsyncExitStack() as stack:
        enter, model, mock_url = stack.enter_async_context, FIRST_RUN_MODEL, None
        flags = ["--device", "cpu", "--model", model, "--slots", NATIVE_SLOTS]
        if backend == "mock":
            command = [sys.executable, "-m", mock.__name__]
            model = mock.MODEL
            mock_url = (await enter(serve("isolation-upstream", command, "/counts", {"PYTHONPATH": str(ROOT)}))).url
            flags = ["--attach", f"{model}={mock_url}", "--slots", mock.SLOTS, "--hang-s", MOCK_HANG_S]
        command = [SLACKWATER, "serve", "--webhook-allow", "127.0.0.1", "--max-sync-requests", PLACES, *flags]
        faulty = {"PYTHONPATH": str(Path(__file__).with_name("faulty"))}
        server = await enter(serve(f"isolation-{backend}", command, f"/health/ready?model={model}", faulty))
        admin = await enter(Account(server.url, server.key, model))
        # The gate would take the two clients for another program that needs the cores.
        (await admin.call("PATCH", f"/admin/models/{model}/controls", {"gate_close": 1})).json()
        key = await _new_key(admin, "B")
        account, target = await enter(Account(server.url, key, model)), await enter(Target(server.url, key, model))
        b = Bystander(account, target, stack.enter_context(Receiver()))
        await b.measure()  # A warm-up
        yield Site(server, admin, b, mock_url)


async def _receive(pipe: Connection) -> object:
    if not await asyncio.to_thread(pipe.poll, _A_S):
        return Failed(f"nothing within {_A_S:g} s")
    return pipe.recv()


@asynccontextmanager
async def _account_a(site: Site, scenario: Scenario) -> AsyncIterator[Connection]:
    """A new account for each scenario, so that none inherits the work that another was charged for."""
    key = await _new_key(site.admin, scenario.name, requests_per_minute=1 if scenario.one_request_a_minute else None)
    ours, theirs = multiprocessing.Pipe()
    arguments = scenario.action, theirs, site.server.url, key, site.admin.model, site.mock_url
    process = multiprocessing.get_context("forkserver").Process(target=neighbour.act, args=arguments)
    with ours:
        with theirs:
            process.start()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


async def _beside(site: Site, scenario: Scenario) -> tuple[Figures, object]:
    """B's figures, and what A got."""
    if scenario.restarts:
        async with site.b.items_beside(), _account_a(site, scenario) as a:
            got = await _receive(a)
        return await site.b.measure(), got
    async with _account_a(site, scenario) as a:
        got, figures = await _receive(a), await site.b.measure()
        if got == neighbour.BEGUN:
            if not a.poll():  # Otherwise A has failed and left.
                a.send(neighbour.MEASURED)
            got = await _receive(a)
        return figures, got


async def _run(site: Site, scenario: Scenario) -> Row:
    memory = GatewayMemory(site.server.process)
    watching = asyncio.create_task(memory.watch())
    try:
        # The mock's speed is fixed, while the real engine's drifts with the machine's.
        if site.alone is None or scenario.backend == "native":
            site.alone = await site.b.measure()
        beside, got = await _beside(site, scenario)
        deadline = time.monotonic() + _FALL_S
        await asyncio.sleep(0.5)
        while memory.now_mb() > memory.before_mb + MAX_KEPT_MB and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
    finally:
        watching.cancel()
    memory_mb = memory.before_mb, memory.peak_mb, memory.now_mb()
    as_expected = not isinstance(got, Failed)
    return Row(scenario.name, scenario.backend, scenario.share, site.alone, beside, memory_mb, str(got), as_expected)


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="extend", nargs="+", choices=[each.name for each in SCENARIOS])
    only, rows, began = parser.parse_args().only, [], time.monotonic()
    # The servers have sessions of their own, so only unwinding stops them.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    multiprocessing.set_forkserver_preload([Scenario.__module__])
    print(HEADER, flush=True)
    for backend in ("native", "mock"):
        if chosen := [each for each in SCENARIOS if each.backend == backend and (not only or each.name in only)]:
            async with _site(backend) as site:
                for scenario in chosen:
                    rows.append(await _run(site, scenario))
                    print(rows[-1], flush=True)
    misses, seconds = [miss for row in rows for miss in row.misses()], round(time.monotonic() - began)
    record("isolation", {"rows": list(map(asdict, rows)), "misses": misses, "seconds": seconds})
    print(f"\nIt took {seconds} s. Missed: {'; '.join(misses) or 'nothing'}.")
    return not misses


if __name__ == "__main__":
    raise SystemExit(not asyncio.run(main()))

"""Two ranks of one core each against one rank: bulk speed, a rank's memory for weights, and the sync tax.

BENCHMARK_MODEL=NAME python -m benchmarks.ranks [--rounds N] [--trace FILE] [--requests N]
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median

from rich import print
from rich.table import Table

from benchmarks import workloads
from benchmarks.servers import HERE, MODEL, OUT, record, slackwater
from slackwater.cli.bench.run import BenchOptions, measure
from slackwater.engine.models.checkpoint import read_config

ONE_RANK = "one rank, one core"
TWO = ["--threads", 1, "--tensor-parallel", 2]
LAYOUTS = {
    ONE_RANK: ["--threads", 1],
    "two ranks, tensor": TWO,
    "two ranks, expert": [*TWO, "--expert-parallel"],
    "one rank, two cores": ["--threads", 2],
}
COLUMNS = {"bulk": "bulk, output tokens/s", "per_token_ms": "one stream, ms a token", "peak_mb": "a rank's peak, MB"}
SMALL_CACHE = ["--kv-cache-mb", 1024]  # The default would take seconds longer to start.
KV_CACHE_MB = 8


def peak_mb(flags: list[object]) -> float:
    """The most that loading adds to any one rank's memory, without its KV cache."""
    with tempfile.TemporaryDirectory() as folder:
        way = "expert" if "--expert-parallel" in flags else "tensor"
        places = [[rank, "2", way, f"{folder}/ranks"] for rank in "01"] if "--tensor-parallel" in flags else [[]]
        command = [sys.executable, str(HERE / "load_once.py"), MODEL, str(KV_CACHE_MB)]
        ranks = [subprocess.Popen([*command, *place], stdout=subprocess.PIPE) for place in places]
        return float(max(json.loads(each.communicate()[0])["peak_mb"] for each in ranks)) - KV_CACHE_MB * 2**20 / 1e6


async def speeds(layouts: dict[str, list[object]], rounds: int) -> dict[str, dict[str, list[float]]]:
    """One server is up at a time: with a rank on every core, even an idle server's timers would stall them all."""
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in layouts}
    for _, (name, flags) in product(range(rounds), layouts.items()):
        async with slackwater(*flags, *SMALL_CACHE) as server:
            runner = await workloads.over_http(server.target)
            await runner.whole_batch([(workloads.single()[0][0], 2)])
            runs[name]["per_token_ms"].append(1000 * (await runner.one_stream(workloads.single()))[1])
            started = time.monotonic()
            runs[name]["bulk"].append(await runner.whole_batch(workloads.bulk()) / (time.monotonic() - started))
            print(name, {key: round(values[-1], 1) for key, values in runs[name].items()}, flush=True)
    return runs


async def compare(rounds: int) -> None:
    config = read_config(MODEL)
    layouts = {name: flags for name, flags in LAYOUTS.items() if config.experts or "--expert-parallel" not in flags}
    runs = await speeds(layouts, rounds)
    for name, flags in layouts.items():
        runs[name]["peak_mb"] = [peak_mb(flags)]
    record("ranks", runs)
    table = Table("", *COLUMNS.values(), caption=f"Medians. In brackets: over {ONE_RANK}, round by round.")
    for name, figures in runs.items():
        ratios = {key: median(map(truediv, figures[key], runs[ONE_RANK][key])) for key in COLUMNS}
        table.add_row(name, *(f"{median(figures[key]):,.1f} ({ratios[key]:.2f})" for key in COLUMNS))
    print(table)


async def main(rounds: int, trace: Path | None, requests: int) -> None:
    if rounds:
        await compare(rounds)
    if requests:
        async with slackwater(*TWO, *SMALL_CACHE) as server:
            await measure(server.target, BenchOptions(trace, requests), OUT / "ranks-tax")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="Of speed. 0 skips speed and memory.")
    parser.add_argument("--trace", type=Path, help="For the sync tax. Without one, arrivals are synthetic.")
    parser.add_argument("--requests", type=int, default=60, help="In each replay of the trace. 0 skips the sync tax.")
    args = parser.parse_args()
    asyncio.run(main(args.rounds, args.trace, args.requests))

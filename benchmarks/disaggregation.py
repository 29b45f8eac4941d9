"""The gaps between a stream's tokens while long prompts arrive, with a prefill replica and without, on two cores.

python -m benchmarks.disaggregation [--prompts 12] [--prompt-tokens 1024] [--every-s 5] [--streams 2]

Each layout gets the same streams and the same uncached prompts at the same times. The ratio is taken against whichever
layout without a prefill replica has the shorter p99 gap. `--prompts 0` shows each layout's gaps when undisturbed.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.servers import MODEL, record
from slackwater.cli.bench.target import RequestTiming, Target, words
from slackwater.store import Store
from tests.fleet.processes import ADMIN_KEY, Fleet
from tests.support.serving import START_S

DISAGGREGATED = "prefill and decode replicas"
LAYOUTS = {
    "one 2-thread replica": [("both", 2)],
    "two 1-thread replicas": [("both", 1), ("both", 1)],
    DISAGGREGATED: [("prefill", 1), ("decode", 1)],
}
"""The role and the threads of each replica."""
STREAM_TOKENS, ANSWER_TOKENS = 128, 4
_REPORT_S = 2.5  # Gateways have found a worker, and a worker has reported, after this long.


async def replay(url: str, args: argparse.Namespace) -> dict[str, Any]:
    async with Target(url, ADMIN_KEY, MODEL) as target:
        await asyncio.gather(*(target.stream(words(300, ("warm-up", number)), 8) for number in range(2)))
        began = time.monotonic() + 1
        ends = began + max(args.prompts, 1) * args.every_s

        async def chat(number: int) -> list[RequestTiming]:
            answers: list[RequestTiming] = []
            while time.monotonic() < ends:
                answers.append(await target.stream(words(16, (number, len(answers))), STREAM_TOKENS))
            return answers

        arrivals = (
            target.stream(words(args.prompt_tokens, ("long", number)), ANSWER_TOKENS, began + number * args.every_s)
            for number in range(args.prompts)
        )
        chats, prompts = await asyncio.gather(
            asyncio.gather(*map(chat, range(args.streams))), asyncio.gather(*arrivals)
        )
    streams = list(itertools.chain(*chats))
    if errors := [each.error for each in (*streams, *prompts) if each.error]:
        raise SystemExit(f"{len(errors)} requests failed, the first with {errors[0]}")
    gaps = [b - a for each in streams for a, b in itertools.pairwise(each.chunks) if began <= a <= ends]
    first_tokens = [each.first_token_s for each in prompts]
    return {"gaps": len(gaps), "gap_ms": percentiles(gaps), "long_prompt_first_token_ms": percentiles(first_tokens)}


def percentiles(seconds: list[float]) -> dict[str, float]:
    named = {"p50": 50, "p99": 99, "max": 100} if seconds else {}
    return {name: round(1000 * float(np.percentile(seconds, at)), 1) for name, at in named.items()}


def measure(replicas: list[tuple[str, int]], args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/slackwater.db"
        settings = {"model": MODEL, "device": "cpu", "kv_cache_mb": 512, "worker_host": "127.0.0.1"}
        with Fleet(Path(folder), database_url=url, log_format="text", **settings) as fleet, Store(url) as store:
            gateway = fleet.gateway().wait()
            for role, threads in replicas:  # One at a time, because each times its steps as it starts.
                fleet.real_worker(variables={"SLACKWATER_ROLE": role}, threads=threads).wait(START_S)
            time.sleep(_REPORT_S)
            figures = asyncio.run(replay(gateway.url, args))
            time.sleep(_REPORT_S)
            for worker in store.workers.live():
                if worker.snapshot and worker.snapshot.transfers:
                    figures["transfers"] = worker.snapshot.transfers.outcomes
            return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--every-s", type=float, default=5.0)
    parser.add_argument("--streams", type=int, default=2)
    args = parser.parse_args()
    layouts = {}
    for name, replicas in LAYOUTS.items():
        layouts[name] = measure(replicas, args)
        print(f"{name}: {layouts[name]}", flush=True)
    p99 = {name: figures["gap_ms"]["p99"] for name, figures in layouts.items()}
    ratio = p99.pop(DISAGGREGATED) / min(p99.values())
    print(f"p99 gap with a prefill replica, over the best without: {ratio:.2f} (target: at most 0.5)")
    record("disaggregation", layouts | {"ratio": ratio, "options": vars(args)})


if __name__ == "__main__":
    main()

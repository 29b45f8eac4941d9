"""What Slackwater adds to a server that it is attached to, and what it costs.

python -m benchmarks.attach azure_conv.csv llama.cpp vllm
"""

import argparse
import asyncio
import json
import secrets
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.servers import attached, llama_cpp, record, vllm
from slackwater.cli.bench import figures
from slackwater.cli.bench.backlog import Backlog, DirectBacklog, QueuedBacklog
from slackwater.cli.bench.replay import Replay, fit_time_scale, replay, replay_with_backlog, split_trace, with_backlog
from slackwater.cli.bench.run import BenchOptions
from slackwater.cli.bench.target import Target, words
from slackwater.engine.scheduling.policy import EXPECT_LIVE_S

# With the flags that `slackwater doctor` advises.
UPSTREAMS = {
    "llama.cpp": lambda: llama_cpp("-np", 8, "-c", 8192, "--metrics", "-b", 256),
    "vllm": lambda: vllm("--dtype", "float32", "--enforce-eager", "--block-size", 32),
}


async def overhead(server: Target, ours: Target) -> dict[str, float]:
    """The median difference within pairs of one-token requests, which take turns at going first."""
    prompt, times = words(4, 0), {server: [], ours: []}
    for turn in range(100):
        for target in (server, ours)[:: 1 if turn % 2 else -1]:
            times[target].append(1000 * (await target.stream(prompt, 1)).first_token_s)
    added = statistics.median(through - straight for straight, through in zip(*times.values(), strict=True))
    return {"straight_ms": statistics.median(times[server]), "added_ms": added}


async def throughput(
    queued: Callable[[], Backlog], straight: Callable[[int], Backlog], seconds: float
) -> dict[str, Any]:
    """Tokens per second, with no live traffic. The queue goes first and last, so that drift favours neither."""

    async def rate(backlog: Backlog) -> float:
        async def count() -> float:
            first, began = await backlog.tokens(), time.monotonic()
            await asyncio.sleep(seconds)
            return (await backlog.tokens() - first) / (time.monotonic() - began)

        return await with_backlog(backlog, count)

    ours = [await rate(queued())]
    theirs = {concurrency: await rate(straight(concurrency)) for concurrency in (16, 64)}
    await asyncio.sleep(EXPECT_LIVE_S)  # To the queue, those were live traffic.
    ours.append(await rate(queued()))
    return {"queued": ours, "straight": theirs, "ratio": statistics.mean(ours) / max(theirs.values())}


async def coserving(
    ways: dict[str, tuple[Target, Callable[[], Backlog]]], server: Target, options: BenchOptions
) -> dict[str, Any]:
    """Every way is compared with the same replay, sent straight to the idle server."""
    arrivals, salt = options.arrivals(), secrets.token_hex()
    time_scale = await fit_time_scale(server, arrivals, options.rounds, options.busy)
    empty, loaded = Replay(), {name: Replay() for name in ways}
    for part in split_trace(arrivals, time_scale, options.rounds):
        empty.extend(await replay(server, part, salt))
        for name, (live, new_backlog) in ways.items():
            loaded[name].extend(await replay_with_backlog(live, part, f"{salt} {name}", new_backlog(), options.alone_s))
    results = {name: figures.summarize(empty, each, None) for name, each in loaded.items()}
    # Around live traffic the queue holds back, so its own rate alone would flatter its harvest.
    best = max(result["queued_tokens_per_s"]["alone"] for result in results.values())
    for result in results.values():
        result["harvest"] = result["queued_tokens_per_s"]["beside_sync"] / (best * empty.idle_share)
    return results


async def measure(name: str, options: BenchOptions, parts: list[str], seconds: float) -> None:
    async with UPSTREAMS[name]() as upstream, attached(upstream) as service:
        server, ours, result = upstream.target, service.target, {}

        def straight(concurrency: int) -> Callable[[], Backlog]:
            extra = {"priority": 100} if name == "vllm" else {}
            return lambda: DirectBacklog(server, secrets.token_hex(), concurrency, extra)

        def queued() -> Backlog:
            return QueuedBacklog(ours, secrets.token_hex())

        ways = {
            "backlog straight": (server, straight(16)),
            "live through": (ours, queued),
            "live direct": (server, queued),
        }
        ways = {way: each for way, each in ways.items() if way.split()[-1] in parts}
        steps = {
            "throughput": lambda: throughput(queued, lambda concurrency: straight(concurrency)(), seconds),
            "overhead": lambda: overhead(server, ours),
            "coserving": lambda: coserving(ways, server, options),
        }
        for part in [part for part in steps if part in parts or (part == "coserving" and ways)]:
            result[part] = await steps[part]()
            print(name, part, json.dumps(result[part]), flush=True)
    record(f"attach-{name}", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("servers", nargs="+", choices=UPSTREAMS)
    parser.add_argument("--parts", nargs="+", default=["throughput", "overhead", "straight", "through", "direct"])
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=40, help="of each backlog")
    args = parser.parse_args()
    for each in args.servers:
        asyncio.run(
            measure(
                each, BenchOptions(args.trace, args.requests, rounds=args.rounds, alone_s=4), args.parts, args.seconds
            )
        )

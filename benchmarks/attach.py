"""What Slackwater adds to a server that it is attached to, and what it costs.

python -m benchmarks.attach azure_conv.csv vllm-plugin vllm llama.cpp
"""

import argparse
import asyncio
import json
import secrets
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import steady
from benchmarks.servers import Running, attached, record, vllm
from benchmarks.streams import Lengths, SteadyLoad, set_controls
from slackwater.cli.bench import figures
from slackwater.cli.bench.backlog import Backlog, DirectBacklog, QueuedBacklog, batch_info, items, submit
from slackwater.cli.bench.replay import Replay, fit_time_scale, replay, replay_with_backlog, split_trace, with_backlog
from slackwater.cli.bench.run import BenchOptions
from slackwater.cli.bench.target import Target, words
from slackwater.core.vllm_plugin import SCHEDULER_CLS
from slackwater.engine.scheduling.policy import EXPECT_LIVE_S

PARTS = ("throughput", "steady", "overhead", "through", "direct")
_CONCURRENCIES = (16, 64, 256)
_VLLM_SLOTS = 128  # its default on a CPU


def upstream_of(name: str, vllm_flags: list[str]) -> Running:
    if name == "llama.cpp":
        return steady.llama_cpp(slots=8)
    plugin = ["--scheduler-cls", SCHEDULER_CLS] if name == "vllm-plugin" else []
    return vllm("--block-size", 32, "--max-num-seqs", _VLLM_SLOTS, *vllm_flags, *plugin)


async def rate(backlog: Backlog, seconds: float) -> float:
    async def count() -> float:
        first, began = await backlog.tokens(), time.monotonic()
        await asyncio.sleep(seconds)
        return (await backlog.tokens() - first) / (time.monotonic() - began)

    return await with_backlog(backlog, count)


async def overhead(server: Target, ours: Target) -> dict[str, float]:
    """The median difference within pairs of one-token requests, which take turns at going first."""
    prompt, times = words(4, 0), {server: [], ours: []}
    for turn in range(400):
        for target in (server, ours)[:: 1 if turn % 2 else -1]:
            times[target].append(1000 * (await target.stream(prompt, 1)).first_token_s)
    added = statistics.median(through - straight for straight, through in zip(*times.values(), strict=True))
    return {"straight_ms": statistics.median(times[server]), "added_ms": added}


async def throughput(server: Target, ours: Target, count: int) -> dict[str, Any]:
    """Tokens per second over a whole batch, with no live traffic. A window of time would cut large steps' work short.

    The queue goes first and last, so that drift favours neither.
    """

    async def queued() -> float:
        await asyncio.sleep(EXPECT_LIVE_S)  # To the queue, what came before was live traffic.
        began, batch_id = time.monotonic(), await submit(ours, islice(items(secrets.token_hex()), count))
        while pending := (info := await batch_info(ours, batch_id))["progress"]["pending"]:
            await asyncio.sleep(2 if pending > _VLLM_SLOTS else 0.2)  # A poll takes time from the server's cores.
        return float(info["usage"]["total_tokens"]) / (time.monotonic() - began)

    async def straight(concurrency: int) -> float:
        began, batch = time.monotonic(), islice(items(secrets.token_hex()), count)

        async def client() -> int:
            return sum([(await server.stream(*item)).usage["total_tokens"] for item in batch])

        return sum(await asyncio.gather(*(client() for _ in range(concurrency)))) / (time.monotonic() - began)

    first, theirs, last = await queued(), {each: await straight(each) for each in _CONCURRENCIES}, await queued()
    return {"queued": [first, last], "straight": theirs, "ratio": (first + last) / 2 / max(theirs.values())}


async def coserving(
    ways: dict[str, Target],
    server: Target,
    queued: Callable[[], Backlog],
    straight: Callable[[], Backlog],
    options: BenchOptions,
) -> dict[str, Any]:
    """Each way that live traffic can take is compared with the same replay, sent straight to the idle server.

    The replays take turns slice by slice, and a second one on the idle server gives the noise.
    """
    arrivals, salt = options.arrivals(), secrets.token_hex()
    time_scale = await fit_time_scale(server, arrivals, options.rounds, options.busy)
    empty, again, loaded, alone = Replay(), Replay(), {name: Replay() for name in ways}, []
    for part in split_trace(arrivals, time_scale, options.rounds):
        empty.extend(await replay(server, part, salt))
        for name, live in ways.items():
            loaded[name].extend(await replay_with_backlog(live, part, f"{salt} {name}", queued(), options.alone_s))
        again.extend(await replay(server, part, f"{salt} again"))
        alone.append(await rate(straight(), 2 * options.alone_s))
    results = {name: figures.summarize(empty, each, again) for name, each in loaded.items()}
    # Around live traffic the queue keeps its steps short, so its own rate alone would flatter its harvest.
    best = max(statistics.mean(alone), *(each["queued_tokens_per_s"]["alone"] for each in results.values()))
    for result in results.values():
        result["harvest"] = result["queued_tokens_per_s"]["beside_sync"] / (best * empty.idle_share)
        result["queued_tokens_per_s"]["straight"] = best
    return results


async def measure(name: str, args: argparse.Namespace) -> None:
    options = BenchOptions(args.trace, args.requests, rounds=args.rounds, alone_s=3)
    load = SteadyLoad(Lengths(32, 32), Lengths(64, 16), 4000, 10, args.seconds, finished_only=True)
    flags = ["--slots", _VLLM_SLOTS] if name == "vllm" else []  # The other two report their slots.
    async with upstream_of(name, args.vllm_flags.split()) as upstream, attached(upstream, *flags) as service:
        server, ours, result = upstream.target, service.target, {}
        await set_controls(ours, gate_close=1)  # This process shares the CPUs, and the gate would count it.

        def straight() -> Backlog:
            return DirectBacklog(server, secrets.token_hex(), _CONCURRENCIES[0], {})

        def queued() -> Backlog:
            return QueuedBacklog(ours, secrets.token_hex())

        ways = {way: live for way, live in (("through", ours), ("direct", server)) if way in args.parts}
        steps = {
            "throughput": lambda: throughput(server, ours, args.items),
            "steady": lambda: steady.measure(ours, load, streams=1, times=3),
            "overhead": lambda: overhead(server, ours),
            "coserving": lambda: coserving(ways, server, queued, straight, options),
        }
        for part in [part for part in steps if part in args.parts or (part == "coserving" and ways)]:
            result[part] = await steps[part]()
            print(name, part, json.dumps(result[part]), flush=True)
    record(f"attach-{name}", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("servers", nargs="+", choices=["vllm-plugin", "vllm", "llama.cpp"])
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--vllm-flags", default="--dtype float32", help="Its best on this machine.")
    parser.add_argument("--requests", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=30, help="Of each window beside a steady stream.")
    parser.add_argument("--items", type=int, default=384, help="In each batch that is timed with no live traffic.")
    args = parser.parse_args()
    for each in args.servers:
        asyncio.run(measure(each, args))

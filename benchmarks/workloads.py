"""single, bulk and prefix, on Slackwater and its peers in turn.

[BENCHMARK_MODEL=NAME] python -m benchmarks.workloads [--rounds N] [--no-prefix] [slackwater llama.cpp vllm ...]
"""

import argparse
import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from itertools import product
from multiprocessing import get_context
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

from rich import print
from rich.table import Table

from benchmarks import in_process
from benchmarks.servers import SERVERS, record
from slackwater.cli.bench.backlog import batch_info, has_queue, submit
from slackwater.cli.bench.target import Target, words

Batch = list[tuple[str, int]]
FAR_BEHIND = 2.5  # a server this many times slower than the first runs a batch only once
REST_S = 3  # after a turn, vLLM spins for a while, and Slackwater's gate is closed
FLOOR = "linear-layer floor"
COLUMNS = {
    "first_ms": "single: first token, ms",
    "per_token_ms": "single: per token, ms",
    "bulk": "bulk, output tokens/s",
    "prefix": "prefix, output tokens/s",
}


def single() -> Batch:
    return [(words(128, secrets.token_hex()), 64)]


def bulk() -> Batch:
    return [single()[0] for _ in range(32)]


def prefix() -> Batch:
    shared = words(512, secrets.token_hex())
    return [(shared + words(32, secrets.token_hex()), 32) for _ in range(32)]


class Runner(NamedTuple):
    one_stream: Callable[[Batch], Awaitable[tuple[float, float]]]
    """Seconds to the first token, and per token."""
    whole_batch: Callable[[Batch], Awaitable[int]]
    """The output tokens made."""


async def over_http(target: Target) -> Runner:
    async def one_stream(batch: Batch) -> tuple[float, float]:
        answer = await target.stream(*batch[0])
        assert (answer.usage["prompt_tokens"], answer.output_tokens) == (128, 64), answer
        return answer.first_token_s, answer.per_token_s

    async def queued(batch: Batch) -> int:
        batch_id = await submit(target, batch)
        while (info := await batch_info(target, batch_id))["progress"]["pending"]:
            await asyncio.sleep(0.05 if info["progress"]["succeeded"] else 0.3)
        return int(info["usage"]["completion_tokens"])

    async def at_once(batch: Batch) -> int:
        answers = await asyncio.gather(*(target.stream(*item) for item in batch))
        return sum(answer.usage["completion_tokens"] for answer in answers)

    return Runner(one_stream, queued if await has_queue(target) else at_once)


def spawn(stack: AsyncExitStack) -> Callable[..., Awaitable[Any]]:
    pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    return partial(asyncio.get_running_loop().run_in_executor, pool)


async def start(stack: AsyncExitStack, name: str) -> Runner:
    if name == "transformers":
        call = spawn(stack)
        runner = Runner(partial(call, in_process.transformers_stream), partial(call, in_process.transformers_batch))
    else:
        runner = await over_http((await stack.enter_async_context(SERVERS[name]())).target)
    await warm_up(runner)
    return runner


async def warm_up(runner: Runner) -> None:
    await runner.one_stream(single())
    await runner.whole_batch([(prompt, 2) for prompt, _ in bulk()[:8]])


async def main(names: list[str], bulk_rounds: int, with_prefix: bool) -> None:
    """The servers stay up and take turns, so that a machine whose speed drifts treats them alike."""
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in [*names, FLOOR]}
    async with AsyncExitStack() as stack:
        runners = {name: await start(stack, name) for name in names}
        floor = partial(spawn(stack), in_process.linear_floor)
        for _, (name, runner) in product(range(bulk_rounds + 2), runners.items()):
            await asyncio.sleep(REST_S)
            for key, seconds in zip(("first_ms", "per_token_ms"), await runner.one_stream(single()), strict=True):
                runs[name][key].append(1000 * seconds)
        for workload, rounds in ((bulk, bulk_rounds), (prefix, min(bulk_rounds, 3) * with_prefix)):
            for _ in range(rounds):
                runs[FLOOR][workload.__name__].append((await floor())[workload.__name__])
                for name, runner in runners.items():
                    rates, ours = runs[name][workload.__name__], runs[names[0]][workload.__name__]
                    if rates and rates[0] * FAR_BEHIND < ours[0]:
                        continue
                    await asyncio.sleep(REST_S)
                    batch, started = workload(), time.monotonic()
                    tokens = await runner.whole_batch(batch)
                    assert tokens == sum(count for _, count in batch)
                    rates.append(tokens / (time.monotonic() - started))
                    print(workload.__name__, name, f"{rates[-1]:.0f}", flush=True)
    record("workloads", runs)

    table = Table("", *COLUMNS.values(), caption=f"Medians. In brackets: {names[0]} over this one, round by round.")
    for name, figures in runs.items():
        cells = [
            f"{median(values):.1f} ({median(map(truediv, runs[names[0]][key], values)):.2f})" if values else ""
            for key, values in ((key, figures[key]) for key in COLUMNS)
        ]
        table.add_row(name, *cells)
    print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", default=["slackwater", "transformers"])
    parser.add_argument("--rounds", type=int, default=5, help="Of bulk. single gets two more, and prefix at most 3.")
    parser.add_argument("--no-prefix", action="store_true")
    args = parser.parse_args()
    asyncio.run(main(args.servers, args.rounds, not args.no_prefix))

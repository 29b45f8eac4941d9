"""single, bulk and prefix, on Slackwater and its peers in turn.

python -m benchmarks.workloads [slackwater transformers llama.cpp vllm ...]
"""

import asyncio
import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from rich import print
from rich.table import Table

from benchmarks import in_process
from benchmarks.servers import SERVERS, record
from slackwater.cli.bench.backlog import batch_info, has_queue, submit
from slackwater.cli.bench.target import Target, words

Batch = list[tuple[str, int]]
SINGLE_RUNS, BATCH_RUNS = 7, 3
SLOW_S = 20  # a batch that takes this long is steady enough to run once


def single() -> Batch:
    return [(words(128, secrets.token_hex()), 64)]


def bulk() -> Batch:
    return [single()[0] for _ in range(32)]


def prefix() -> Batch:
    shared = words(512, secrets.token_hex())
    return [(shared + words(32, secrets.token_hex()), 32) for _ in range(32)]


async def over_http(target: Target) -> dict[str, float]:
    async def one_stream(batch: Batch) -> tuple[float, float]:
        answer = await target.stream(*batch[0])
        assert (answer.usage["prompt_tokens"], answer.output_tokens) == (128, 64), answer
        return answer.first_token_s, answer.per_token_s

    async def queued(batch: Batch) -> int:
        batch_id = await submit(target, batch)
        while (info := await batch_info(target, batch_id))["progress"]["pending"]:
            await asyncio.sleep(0.1)
        return int(info["usage"]["completion_tokens"])

    async def at_once(batch: Batch) -> int:
        answers = await asyncio.gather(*(target.stream(*item) for item in batch))
        return sum(answer.usage["completion_tokens"] for answer in answers)

    return await run_all(one_stream, queued if await has_queue(target) else at_once)


async def transformers() -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        loop = asyncio.get_running_loop()
        return await run_all(
            lambda batch: loop.run_in_executor(pool, in_process.transformers_stream, batch),
            lambda batch: loop.run_in_executor(pool, in_process.transformers_batch, batch),
        )


async def run_all(
    one_stream: Callable[[Batch], Awaitable[tuple[float, float]]], whole_batch: Callable[[Batch], Awaitable[int]]
) -> dict[str, float]:
    """Medians, after a warm-up. Tokens per second count output tokens only."""
    await one_stream(single())
    await whole_batch([(prompt, 2) for prompt, _ in bulk()[:8]])
    first_s, per_token_s = zip(*[await one_stream(single()) for _ in range(SINGLE_RUNS)], strict=True)
    figures = {"first_ms": 1000 * statistics.median(first_s), "per_token_ms": 1000 * statistics.median(per_token_s)}
    for workload in (bulk, prefix):
        seconds: list[float] = []
        while len(seconds) < BATCH_RUNS and sum(seconds) < SLOW_S:
            batch, started = workload(), time.monotonic()
            tokens = await whole_batch(batch)
            seconds.append(time.monotonic() - started)
            assert tokens == sum(count for _, count in batch)
        figures[workload.__name__] = tokens / statistics.median(seconds)
    return figures


async def main(names: list[str]) -> None:
    results: dict[str, Any] = {}
    for name in names:
        if name == "transformers":
            results[name] = await transformers()
        else:
            async with SERVERS[name]() as server:
                results[name] = await over_http(server.target)
        print(name, results[name])
    results["linear-layer floor"] = in_process.linear_floor()
    record("workloads", results)

    table = Table("", "single: first token, ms", "single: per token, ms", "bulk, tokens/s", "prefix, tokens/s")
    for name, figures in results.items():
        ours = results.get("slackwater", figures)
        table.add_row(name, *(f"{value:.1f} ({ours[key] / value:.2f})" for key, value in figures.items()))
    table.caption = "In brackets: Slackwater's figure over this one."
    print(table)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["slackwater", "transformers"]))

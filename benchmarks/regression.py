"""Compares the working tree ("now") with an earlier commit ("then"): greedy tokens, speed and sync tax.

    python -m benchmarks.regression [REVISION] [--trace azure_conv.csv]

Three servers stay up and take turns, in an order that rotates, so that a machine whose speed drifts treats them alike.
The third ("again") runs the earlier commit too, so its ratio to "then" shows the noise. The exit status is 1 if the
greedy tokens differ.
"""

import argparse
import asyncio
import json
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

from rich import print
from rich.table import Table

from benchmarks import revisions, workloads
from benchmarks.servers import record, slackwater_at
from slackwater.cli.bench import figures
from slackwater.cli.bench.backlog import QueuedBacklog
from slackwater.cli.bench.replay import Replay, fit_time_scale, replay, replay_with_backlog, split_trace
from slackwater.cli.bench.run import BenchOptions
from slackwater.cli.bench.target import Target, fixed_length, words

Targets = dict[str, Target]
Samples = dict[str, dict[str, list[float]]]
"""By figure and then by server, one value for each round."""

SERVERS = ("now", "then", "again")
PARTS = ("tokens", "single", "bulk", "tax")
KV_CACHE_MB = 512
GREEDY_TOKENS = 24
PROMPTS = [
    "The",
    "The tide turns twice a day because",
    "def fibonacci(n):\n",
    '{"name": "Ada", "languages": [',
    "17 + 25 = 42\n38 + 47 =",
    "Übersetze ins Englische: Die Flut kommt früh. 潮が満ちる。",
    # Around the edge of a KV block, and then long enough for a prefill of several chunks.
    *(words(count, count) for count in (31, 32, 33, 450)),
]


async def start(stack: AsyncExitStack, name: str, code: revisions.Code) -> Target:
    """The gate is turned off, because each server would take the other two for neighbours and pause its queue."""
    target = (await stack.enter_async_context(slackwater_at(code, name, "--kv-cache-mb", KV_CACHE_MB))).target
    await target.call("PATCH", f"/admin/models/{target.model}/controls", b'{"gate_close": 1}')
    await workloads.warm_up(await workloads.over_http(target))
    return target


def turns(targets: Targets, round_number: int) -> Iterator[tuple[str, Target]]:
    names = list(targets)
    first = round_number % len(names)
    return ((name, targets[name]) for name in names[first:] + names[:first])


async def greedy(target: Target) -> list[dict[str, Any]]:
    """Each prompt's tokens and log probabilities: first one at a time, then all at once over a warm prefix cache."""

    async def complete(prompt: str) -> Any:
        body = fixed_length(prompt, GREEDY_TOKENS) | {"model": target.model, "logprobs": 1}
        return (await target.call("POST", "/v1/completions", json.dumps(body).encode()))["choices"][0]["logprobs"]

    return [await complete(prompt) for prompt in PROMPTS] + await asyncio.gather(*map(complete, PROMPTS))


async def compare_tokens(targets: Targets) -> dict[str, dict[str, Any]]:
    outputs = {name: await greedy(target) for name, target in targets.items()}
    results = {}
    for name in ("now", "again"):
        pairs = list(zip(outputs[name], outputs["then"], strict=True))
        equal = [(ours, theirs) for ours, theirs in pairs if ours["tokens"] == theirs["tokens"]]
        errors = [
            abs(a - b)
            for ours, theirs in equal
            for a, b in zip(ours["token_logprobs"], theirs["token_logprobs"], strict=True)
        ]
        results[name] = {
            "outputs": len(pairs),
            "equal": len(equal),
            "largest_logprob_difference": max(errors, default=None),
            "different": [(ours["tokens"], theirs["tokens"]) for ours, theirs in pairs if (ours, theirs) not in equal],
        }
    return results


async def time_single(targets: Targets, rounds: int, samples: Samples) -> None:
    for number in range(rounds):
        batch = workloads.single()
        for name, target in turns(targets, number):
            first_s, per_token_s = await (await workloads.over_http(target)).one_stream(batch)
            samples["One stream: first token, ms"][name].append(1000 * first_s)
            samples["One stream: per token, ms"][name].append(1000 * per_token_s)


async def time_bulk(targets: Targets, rounds: int, samples: Samples) -> None:
    for number in range(rounds):
        batch = workloads.bulk()
        for name, target in turns(targets, number):
            runner, started = await workloads.over_http(target), time.monotonic()
            tokens = await runner.whole_batch(batch)
            assert tokens == sum(count for _, count in batch)
            samples["Bulk, output tokens/s"][name].append(tokens / (time.monotonic() - started))


async def time_sync_tax(targets: Targets, options: BenchOptions, samples: Samples) -> dict[str, Any]:
    """Every server gets the same arrivals. Returns each one's figures as `slackwater bench` reports them."""
    arrivals = options.arrivals()
    time_scale = await fit_time_scale(targets["then"], arrivals, options.rounds, options.busy)
    empty, loaded = ({name: Replay() for name in targets} for _ in range(2))
    salt = secrets.token_hex()
    for number, part in enumerate(split_trace(arrivals, time_scale, options.rounds)):
        for name, target in turns(targets, number):
            empty[name].extend(await replay(target, part, f"{salt} empty"))
            backlog = QueuedBacklog(target, (salt, number))
            loaded[name].extend(await replay_with_backlog(target, part, f"{salt} backlog", backlog, options.alone_s))
    results = {name: figures.summarize(empty[name], loaded[name], None) for name in targets}
    for name, result in results.items():
        for measure, percentile in product(figures.MEASURES, figures.PERCENTILES):
            if (tax := result["sync_tax"][measure][percentile]) is not None:
                samples[f"Sync tax: {measure.replace('_', ' ')}, {percentile}"][name].append(tax)
        if result["harvest"] is not None:
            samples["Harvest"][name].append(result["harvest"])
    return results


def table(samples: Samples) -> Table:
    def ratio(over: list[float], under: list[float]) -> str:
        ratios = list(map(truediv, over, under))
        return f"{median(ratios):.3f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)

    caption = "Medians of the rounds. In brackets: the lowest and the highest round."
    result = Table("", "now", "then", "now / then", "again / then (noise)", caption=caption)
    for figure, values in samples.items():
        now, then, again = (values[name] for name in SERVERS)
        result.add_row(figure, f"{median(now):.2f}", f"{median(then):.2f}", ratio(now, then), ratio(again, then))
    return result


async def main(args: argparse.Namespace) -> int:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        then, now = revisions.export(args.revision), stack.enter_context(revisions.working_tree())
        print(f"now: {now.label}; then: {then.label}")
        results: dict[str, Any] = {"now": now.label, "then": then.label, "options": vars(args), "samples": samples}
        targets = {}
        for name, code in zip(SERVERS, (now, then, then), strict=True):  # One at a time: each calibrates as it starts.
            targets[name] = await start(stack, name, code)
        if "tokens" in args.only:
            results["tokens"] = await compare_tokens(targets)
            print("Greedy outputs, compared with those of then:", results["tokens"])
        if "single" in args.only:
            await time_single(targets, args.single_rounds, samples)
        if "bulk" in args.only:
            await time_bulk(targets, args.bulk_rounds, samples)
        if "tax" in args.only:
            options = BenchOptions(args.trace, args.requests, rounds=args.tax_rounds)
            results["tax"] = await time_sync_tax(targets, options, samples)
    record("regression", results)
    if samples:
        print(table(samples))
    return int("tokens" in results and bool(results["tokens"]["now"]["different"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision", nargs="?", default=revisions.BASELINE)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trace", type=Path, help="Arrivals for the sync tax. The default is a synthetic trace.")
    parser.add_argument("--requests", type=int, default=figures.P99_NEEDS, help="How many of the trace to replay.")
    parser.add_argument("--single-rounds", type=int, default=12)
    parser.add_argument("--bulk-rounds", type=int, default=6)
    parser.add_argument("--tax-rounds", type=int, default=3)
    sys.exit(asyncio.run(main(parser.parse_args())))

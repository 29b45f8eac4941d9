"""The share of prompt tokens that come from the cache, under each way of routing a Mooncake trace to two replicas.

python -m benchmarks.affinity TRACE [--requests 3000] [--kv-cache-mb 128]

The replicas are real, over a tiny random model with SmolLM2's tokenizer: which blocks are hit does not depend on the
weights, and a session's turns lie so far apart in the trace that a real model would take hours on a CPU.
"""

import argparse
import asyncio
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.long_context import save_tiny
from benchmarks.servers import record
from slackwater.app.sync.routing import RoutingKey, choose_replica
from slackwater.cli.bench import trace
from slackwater.cli.bench.replay import prompt_for
from slackwater.cli.bench.target import Target
from slackwater.cli.bench.trace import Arrival
from slackwater.core.requests import GenerateRequest
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.models.checkpoint import fetch
from slackwater.store import Store
from tests.fleet.processes import ADMIN_KEY, Fleet
from tests.support.services import Postgres

IN_FLIGHT = 8
Routing = Callable[[Store], Callable[[Arrival], str | None]]


def by_session(_: Store) -> Callable[[Arrival], str | None]:
    """Every prompt in the trace begins with one system block, and the next block is the conversation's own."""
    return lambda arrival: str(arrival.prefix[:2])


def without_header(_: Store) -> Callable[[Arrival], str | None]:
    return lambda _: None


def round_robin(store: Store) -> Callable[[Arrival], str | None]:
    """The gateway has no such mode, so this takes turns with one header value that leads to each replica."""
    workers, account = store.workers.live(), store.keys.authenticate(ADMIN_KEY).account
    preferences = {str(value): RoutingKey.of(account, str(value), GenerateRequest()) for value in range(64)}
    values = {choose_replica(workers, Counter(), preference).id: value for value, preference in preferences.items()}
    turns = itertools.cycle(values.values())
    return lambda _: next(turns)


async def cached_share(
    urls: list[str], model: str, arrivals: list[Arrival], header: Callable[[Arrival], str | None]
) -> float:
    """In the trace's order, a few at a time, through every gateway."""
    pending, tokens = iter(arrivals), Counter()

    async def lane(url: str) -> None:
        async with Target(url, ADMIN_KEY, model) as target:
            for arrival in pending:
                options = {"headers": {"x-session-affinity": value}} if (value := header(arrival)) else {}
                answer = await target.stream(prompt_for(arrival, "salt"), arrival.output_tokens, options=options)
                assert not answer.error, answer.error
                tokens.update(prompt=answer.usage["prompt_tokens"], **answer.usage["prompt_tokens_details"])

    await asyncio.gather(*map(lane, urls * (IN_FLIGHT // len(urls))))
    return tokens["cached_tokens"] / tokens["prompt"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--kv-cache-mb", type=int, default=128)
    args = parser.parse_args()
    arrivals, shares = trace.scale_lengths(trace.read(args.trace, args.requests), 1 / 16, 1 / 64), {}
    setups: dict[str, tuple[int, Routing]] = {
        "one replica with both caches": (1, without_header),
        "affinity": (2, by_session),
        "no header": (2, without_header),
        "round-robin": (2, round_robin),
    }
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        real = fetch(FIRST_RUN_MODEL)
        model = save_tiny(Path(folder) / "tiny", real.config.vocab_size)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(real.folder / name, model)
        for name, (replicas, routing) in setups.items():
            settings = {"model": model, "threads": 1, "kv_cache_mb": 2 * args.kv_cache_mb // replicas}
            with (
                postgres.database() as url,
                Fleet(Path(folder), database_url=url, **settings) as fleet,
                Store(url) as store,
            ):
                urls = [fleet.gateway(log_format="text").url for _ in range(2)]
                for _ in range(replicas):
                    fleet.real_worker(log_format="text")
                fleet.wait()
                for gateway in urls:
                    fleet.http.get(f"{gateway}/v1/models").raise_for_status()
                shares[name] = asyncio.run(cached_share(urls, model, arrivals, routing(store)))
            print(f"{name}: {shares[name]:.3f} ({shares[name] / next(iter(shares.values())):.2f})", flush=True)
    record("affinity", shares | {"options": vars(args)})


if __name__ == "__main__":
    main()

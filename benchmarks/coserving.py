"""Sync tax and harvest of several servers on one trace, each with time scaled to keep it half busy.

python -m benchmarks.coserving TRACE slackwater priority-alone threshold-alone vllm llama.cpp
"""

import argparse
import asyncio
from pathlib import Path

from benchmarks.servers import OUT, SERVERS
from slackwater.cli.bench.run import BenchOptions, measure


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("servers", nargs="+", choices=SERVERS)
    parser.add_argument("--prompt-scale", type=float, default=1 / 16)
    parser.add_argument("--output-scale", type=float, default=1 / 16)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    for name in args.servers:
        options = BenchOptions(
            args.trace,
            args.requests,
            prompt_scale=args.prompt_scale,
            output_scale=args.output_scale,
            rounds=args.rounds,
            noise=name == "slackwater",  # the others' tax is far outside the noise
            backlog_body={"priority": 100} if name.startswith("vllm") else {},
        )
        print(name, flush=True)
        async with SERVERS[name]() as server:
            await measure(server.target, options, OUT / f"{args.trace.stem}-{name}")


if __name__ == "__main__":
    asyncio.run(main())

"""What the queue gets beside live streams that never stop, at the default `slack` and with a token target.

python -m benchmarks.steady
python -m benchmarks.steady --attach
"""

import argparse
import asyncio
from contextlib import AsyncExitStack
from typing import Any

from benchmarks.servers import CORES, Running, attached, record, serve, slackwater
from benchmarks.streams import Lengths, Pace, Steady, SteadyLoad, set_controls
from slackwater.cli.bench.target import Target


def llama_cpp(slots: int = 32) -> Running:
    """The server and the weights that the tests use, with the flags that `slackwater doctor` advises."""
    from tests.support.llama_cpp import converted  # It loads torch.
    from tests.support.services import program

    flags = ["-t", CORES, "-np", slots, "-c", 8192, "-b", 256, "--metrics", "--offline"]
    return serve("llama.cpp", [program("llama-server"), "-m", converted(), *flags], "/health", {})


def describe(pace: Pace) -> str:
    return (
        f"{pace.token_ms:.1f} ms a token at p50 of {pace.requests} requests, "
        f"first token {pace.first_token_ms:.0f} ms, p99 gap {pace.gap_p99_ms:.0f} ms"
    )


async def measure(target: Target, load: SteadyLoad, streams: int, times: float) -> dict[str, Any]:
    await set_controls(target, gate_close=1)  # This process shares the CPUs, and the gate would count it.
    steady = Steady(target, load)
    # The queue goes first, because on an attached server it holds back for a minute after live traffic.
    rate_alone = await steady.queue_alone()
    print(f"The queue alone: {rate_alone:,.0f} tokens/s", flush=True)
    async with steady.streams(streams):
        alone = await steady.pace_alone()
        print(f"{streams} streams alone: {describe(alone)}", flush=True)

        async def both(name: str, target_ms: float | None, goal: str, queue_goal: str) -> dict[str, Any]:
            pace, rate = await steady.both(target_ms)
            ratio = pace.token_ms / (target_ms or alone.token_ms)
            print(f"{name}: {describe(pace)}\n  Time per token: {ratio:.2f} of {goal}")
            print(
                f"  The queue: {rate:,.0f} tokens/s, {rate / rate_alone:.2f} of its rate alone{queue_goal}", flush=True
            )
            queue = {"queued_tokens_per_s": rate, "queue_ratio": rate / rate_alone}
            return pace._asdict() | {"target_ms": target_ms, "token_ratio": ratio} | queue

        target_ms = times * alone.token_ms
        return {
            "streams": streams,
            "load": vars(load),
            "alone": alone._asdict() | {"queued_tokens_per_s": rate_alone},
            "slack": await both("At the default slack", None, "the pace alone", ""),
            "target": await both(
                f"With a target of {target_ms:.1f} ms", target_ms, "the target (goal: at most 1.1)", " (goal: 0.5)"
            ),
        }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attach", action="store_true", help="Serve from an attached llama.cpp.")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--times", type=float, default=3, help="The target, as a multiple of the streams' pace alone.")
    parser.add_argument("--seconds", type=float, default=60, help="Of each window. The streams alone get half.")
    parser.add_argument("--live", type=int, nargs=2, default=(32, 64), metavar=("IN", "OUT"))
    parser.add_argument("--queued", type=int, nargs=2, default=(64, 16), metavar=("IN", "OUT"))
    parser.add_argument("--items", type=int, default=4000, help="In each backlog.")
    args = parser.parse_args()
    load = SteadyLoad(Lengths(*args.live), Lengths(*args.queued), args.items, 6, args.seconds, args.attach)
    async with AsyncExitStack() as stack:
        service = attached(await stack.enter_async_context(llama_cpp())) if args.attach else slackwater()
        figures = await measure((await stack.enter_async_context(service)).target, load, args.streams, args.times)
    record("steady-attached" if args.attach else "steady", figures)


if __name__ == "__main__":
    asyncio.run(main())

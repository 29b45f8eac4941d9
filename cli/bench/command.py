"""The flags of `slackwater bench`."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from slackwater.core.errors import SlackwaterError


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("it must be more than 0.")
    return value


def bench(
    url: Annotated[str | None, Option(help="Any OpenAI-compatible server.  [default: SLACKWATER_URL]")] = None,
    model: Annotated[str | None, Option(help="The model to call.  [default: the first listed]")] = None,
    trace: Annotated[Path | None, Option(help="Azure's CSV or Mooncake's JSON lines.  [default: synthetic]")] = None,
    requests: Annotated[int, Option(min=2, max=100_000, help="How many to replay; a p99 needs 200.")] = 200,
    seed: Annotated[int, Option(help="For the synthetic trace.")] = 0,
    prompt_scale: Annotated[float, Option(max=100, callback=_positive, help="Multiplies prompt lengths.")] = 1 / 16,
    output_scale: Annotated[float, Option(max=100, callback=_positive, help="Multiplies answer lengths.")] = 1 / 16,
    time_scale: Annotated[
        float | None, Option(callback=_positive, help="Multiplies arrival times.  [default: fitted to --busy]")
    ] = None,
    busy: Annotated[float, Option(min=0.01, max=0.99, help="The share of time with a sync request in flight.")] = 0.5,
    rounds: Annotated[int, Option(min=1, help="Split the trace into this many slices; replays alternate.")] = 10,
    alone_s: Annotated[float, Option(min=1, help="Seconds to time the backlog alone, around each round.")] = 2.0,
    noise: Annotated[bool, Option(help="Replay a second time with an empty queue.")] = True,
    backlog_concurrency: Annotated[int, Option(min=1, max=4096, help="In flight, on a server with no queue.")] = 16,
    backlog_body: Annotated[str, Option(help='JSON added to those requests, such as {"priority": 100}.')] = "{}",
    out: Annotated[Path, Option(help="Writes this name with .json and .png.")] = Path("slackwater-bench"),
    live_url: Annotated[str | None, Option(help="Send the sync requests straight to this attached server.")] = None,
    live_model: Annotated[str | None, Option(help="Its name for the model.  [default: the first listed]")] = None,
) -> None:
    """Measure what a backlog costs live traffic (sync tax) and how much idle time it uses (harvest).

    The key is SLACKWATER_API_KEY. With no URL, it measures this machine's server with its admin key. The key for
    --live-url is SLACKWATER_LIVE_API_KEY.
    """
    import asyncio

    from slackwater.cli.bench.run import BenchOptions, measure
    from slackwater.cli.bench.target import Target
    from slackwater.core.config import load_settings
    from slackwater.core.local_server import local_url, read_admin_key

    try:
        extra = json.loads(backlog_body) | {}
    except (ValueError, TypeError):
        raise SlackwaterError('--backlog-body must be a JSON object, such as {"priority": 100}.') from None
    options = BenchOptions(
        trace,
        requests,
        seed,
        prompt_scale,
        output_scale,
        time_scale,
        busy,
        rounds,
        alone_s,
        noise,
        backlog_concurrency,
        extra,
    )
    url, key = url or os.environ.get("SLACKWATER_URL"), os.environ.get("SLACKWATER_API_KEY")
    if url is None:  # the saved key goes only to the server that it belongs to
        settings = load_settings({}, os.environ)
        url, key = local_url(settings), key or read_admin_key(settings)

    async def run() -> None:
        direct = Target(live_url, os.environ.get("SLACKWATER_LIVE_API_KEY"), live_model) if live_url else nullcontext()
        async with direct as live, Target(url, key, model) as target:
            await measure(target, options, out, live)

    asyncio.run(run())

"""One whole measurement of one server."""

import json
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from slackwater.cli.bench import figures, report, trace
from slackwater.cli.bench.backlog import Backlog, DirectBacklog, QueuedBacklog, has_queue
from slackwater.cli.bench.replay import Replay, fit_time_scale, replay, replay_with_backlog, split_trace
from slackwater.cli.bench.target import Target
from slackwater.cli.bench.trace import Arrival
from slackwater.core.errors import SlackwaterError


@dataclass(frozen=True, slots=True)
class BenchOptions:
    trace: Path | None = None
    requests: int = figures.P99_NEEDS
    seed: int = 0
    prompt_scale: float = 1 / 16
    output_scale: float = 1 / 16
    time_scale: float | None = None
    """If None, the time scale is fitted to `busy`."""
    busy: float = 0.5
    rounds: int = 10
    alone_s: float = 2.0
    noise: bool = True
    backlog_concurrency: int = 16
    backlog_body: dict[str, Any] = field(default_factory=dict)

    def arrivals(self) -> list[Arrival]:
        whole = trace.read(self.trace, self.requests) if self.trace else trace.synthetic(self.requests, self.seed)
        return trace.scale_lengths(whole, self.prompt_scale, self.output_scale)


async def measure(target: Target, options: BenchOptions, out: Path, live: Target | None = None) -> dict[str, Any]:
    """Print the table, and write `out` with the endings .json and .png. `live` takes the sync requests, if given."""
    live = live or target
    arrivals, progress = options.arrivals(), Console(stderr=True, highlight=False, markup=False)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{out}.json").touch()
    except OSError as error:
        raise SlackwaterError(f"Cannot write {out}.json ({error.strerror}): choose another --out.") from None
    queued = await has_queue(target)
    fitted = await fit_time_scale(live, arrivals, options.rounds, options.busy)  # its probes also warm the server
    time_scale = options.time_scale or fitted
    parts = split_trace(arrivals, time_scale, options.rounds)

    def new_backlog() -> Backlog:
        if queued:
            return QueuedBacklog(target, secrets.token_hex())
        return DirectBacklog(target, secrets.token_hex(), options.backlog_concurrency, options.backlog_body)

    kind = "queued batches" if queued else f"{options.backlog_concurrency} ordinary requests, as there is no queue"
    progress.print(f"Each replay has {len(arrivals)} requests in {arrivals[-1].at_s * time_scale:.0f} s.")
    progress.print(f"The backlog is {kind}.")
    # The replays take turns, part by part, so that a machine whose speed drifts treats them alike.
    empty, loaded, again, salt = Replay(), Replay(), Replay(), secrets.token_hex()
    for number, part in enumerate(parts, 1):
        progress.print(f"Round {number} of {len(parts)}")
        empty.extend(await replay(live, part, f"{salt} empty"))
        loaded.extend(await replay_with_backlog(live, part, f"{salt} backlog", new_backlog(), options.alone_s))
        if options.noise:
            again.extend(await replay(live, part, f"{salt} again"))

    result = figures.summarize(empty, loaded, again if options.noise else None)
    result["options"] = asdict(options) | {"time_scale": time_scale, "model": target.model}
    Console().print(report.table(result))
    Path(f"{out}.json").write_text(json.dumps(result, indent=2, default=str) + "\n")
    report.plot(empty, loaded, Path(f"{out}.png"))
    progress.print(f"Wrote {out}.json and {out}.png.")
    return result

"""Sync tax and harvest, from the replays."""

from itertools import pairwise
from typing import Any

import numpy as np

from slackwater.cli.bench.replay import Replay
from slackwater.core.errors import SlackwaterError

P99_NEEDS = 200
"""The fewest requests for a p99, so that at least two lie beyond it."""
MEASURES = ("first_token", "per_token")
PERCENTILES = ("p50", "p99")
_RUNS, _DRAWS = 20, 1000


def latency(replay: Replay) -> dict[str, Any]:
    answered = [answer for answer in replay.answers if not answer.error]
    if not answered:
        raise SlackwaterError(f"Every sync request failed, the first with {replay.answers[0].error}")
    figures: dict[str, Any] = {}
    for measure in MEASURES:
        p50, p99 = np.percentile([1000 * getattr(answer, f"{measure}_s") for answer in answered], [50, 99]).tolist()
        figures[f"{measure}_ms"] = {"p50": p50, "p99": p99 if len(answered) >= P99_NEEDS else None}
    gaps = [1000 * (later - earlier) for answer in answered for earlier, later in pairwise(answer.chunks)]
    return figures | {
        "longest_gaps_ms": sorted(gaps, reverse=True)[:3],
        "refused": len(replay.answers) - len(answered),
        "idle_share": replay.idle_share,
        "seconds": replay.seconds,
    }


def ratios(over: dict[str, Any], under: dict[str, Any]) -> dict[str, Any]:
    return {
        measure: {p: _ratio(over[f"{measure}_ms"][p], under[f"{measure}_ms"][p]) for p in PERCENTILES}
        for measure in MEASURES
    }


def paired(over: Replay, under: Replay) -> dict[str, Any]:
    """The median of each request's own ratio, with a 95% interval.

    Neighbours share a burst and the machine's speed at the time, so the bootstrap draws runs of adjacent requests.
    """
    pairs = [pair for pair in zip(over.answers, under.answers, strict=True) if not (pair[0].error or pair[1].error)]
    figures: dict[str, Any] = {}
    for measure in MEASURES:
        seconds = [(getattr(a, f"{measure}_s"), getattr(b, f"{measure}_s")) for a, b in pairs]
        if not (each := [a / b for a, b in seconds if b > 0]):
            figures[measure] = None
            continue
        runs = np.array_split(each, min(_RUNS, len(each)))
        draws = np.random.default_rng(0).integers(len(runs), size=(_DRAWS, len(runs)))
        low, high = np.percentile([np.median(np.concatenate([runs[at] for at in draw])) for draw in draws], [2.5, 97.5])
        figures[measure] = {"median": float(np.median(each)), "low": float(low), "high": float(high)}
    return figures


def _ratio(over: float | None, under: float | None) -> float | None:
    return over / under if over is not None and under else None


def summarize(empty: Replay, backlog: Replay, again: Replay | None) -> dict[str, Any]:
    replays = {"empty": latency(empty), "backlog": latency(backlog)} | ({"again": latency(again)} if again else {})
    tokens_per_s, alone_per_s = backlog.queued[-1][1] / backlog.seconds, backlog.alone_tokens / backlog.alone_s
    return {
        "sync_tax": ratios(replays["backlog"], replays["empty"]),
        "noise": ratios(replays["again"], replays["empty"]) if again else None,
        "paired_tax": paired(backlog, empty),
        "paired_noise": paired(again, empty) if again else None,
        "harvest": _ratio(tokens_per_s, alone_per_s * empty.idle_share),
        "queued_tokens_per_s": {"beside_sync": tokens_per_s, "alone": alone_per_s},
        "replays": replays,
    }

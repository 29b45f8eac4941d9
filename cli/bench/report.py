"""The figures as a table and as a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from slackwater.cli.bench.figures import MEASURES, P99_NEEDS, PERCENTILES
from slackwater.cli.bench.replay import Replay

_EMPTY, _BACKLOG, _QUEUED = "#8a8f98", "#d9480f", "#1c7ed6"
_BIN_S = 2.0


def table(figures: dict[str, Any]) -> Table:
    replays, noise, pace = figures["replays"], figures["noise"], figures["queued_tokens_per_s"]
    result = Table("", "Empty", "Backlog", *(["Again"] if noise else []), "Sync tax", *(["Noise"] if noise else []))
    result.box, result.pad_edge = box.SIMPLE, False
    for measure in MEASURES:
        for p in PERCENTILES:
            times = [_number(replay[f"{measure}_ms"][p], ".1f") for replay in replays.values()]
            taxes = [_number(ratio[measure][p], ".2f") for ratio in (figures["sync_tax"], noise) if ratio]
            result.add_row(f"{measure.replace('_', ' ').capitalize()} {p}, ms", *times, *taxes)
        intervals = [_interval(each[measure]) for each in (figures["paired_tax"], figures["paired_noise"]) if each]
        result.add_row(f"{measure.replace('_', ' ').capitalize()}, paired", *[""] * len(replays), *intervals)
    gaps = (" ".join(f"{gap:.0f}" for gap in replay["longest_gaps_ms"]) for replay in replays.values())
    result.add_row("Longest gaps, ms", *gaps)
    result.add_row("Refused", *(str(replay["refused"]) for replay in replays.values()))
    result.add_row("Idle share", *(f"{replay['idle_share']:.2f}" for replay in replays.values()))
    result.caption = (
        f"Harvest {_number(figures['harvest'], '.2f')}: {pace['beside_sync']:.0f} queued tokens/s beside sync traffic, "
        f"{pace['alone']:.0f} alone."
    )
    if figures["sync_tax"]["first_token"]["p99"] is None:
        result.caption += f" A p99 needs {P99_NEEDS} answers."
    return result


def _interval(paired: dict[str, float] | None) -> str:
    return "-" if paired is None else "{median:.2f} ({low:.2f} to {high:.2f})".format(**paired)


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def plot(empty: Replay, backlog: Replay, path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    first, per_token, queued = figure.subplots(3, sharex=True)
    for replay, label, style in (
        (empty, "empty queue", {"marker": "o", "facecolors": "none", "edgecolors": _EMPTY, "s": 24}),
        (backlog, "endless backlog", {"marker": ".", "color": _BACKLOG, "s": 20}),
    ):
        answers = [answer for answer in replay.answers if not answer.error]
        times = [answer.due for answer in answers]
        first.scatter(times, [1000 * answer.first_token_s for answer in answers], label=label, **style)
        per_token.scatter(times, [1000 * answer.per_token_s for answer in answers], **style)

    when, tokens = np.array(backlog.queued).T
    edges = np.arange(0, when[-1] + _BIN_S, _BIN_S)
    queued.stairs(np.diff(np.interp(edges, when, tokens)) / _BIN_S, edges, fill=True, color=_QUEUED)
    queued.axhline(backlog.alone_tokens / backlog.alone_s, color=_EMPTY, linestyle="--", label="with no live traffic")
    queued.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    queued.set_xlabel("Seconds into the replay")
    first.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    for axes, label in ((first, "First token, ms"), (per_token, "Per token, ms"), (queued, "Queued tokens/s")):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)

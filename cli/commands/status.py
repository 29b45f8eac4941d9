"""`slackwater status`: the dashboard's overview page, as text."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from slackwater.cli.flags import Json, calls_server
from slackwater.cli.text import duration, one_line, table
from slackwater.core.config import load_settings
from slackwater.core.holds import describe_hold


@calls_server
def status(
    minutes: Annotated[int, Option(min=15, max=1440, help="How far back latency and yield go.")] = 60,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show alerts, the queue's effect on live latency, and the progress of queued work."""
    from slackwater.cli.client import connect

    with connect(load_settings(flags, os.environ)) as client:
        overview, history = (
            client.call("GET", "/admin/overview"),
            client.call("GET", f"/admin/history?minutes={minutes}"),
        )
    if as_json:
        return print(json.dumps({"overview": overview, "history": history}, indent=2))
    answers = {
        "What needs me now?": "\n".join(map(_alert, overview["concerns"])) or "Nothing.",
        "Is the queue hurting live users?": _latency(history["latency"]),
        "Is work moving?": _work(overview),
        "When will my batch finish?": _batches(overview["batches"]),
        f"What did idle time yield in {minutes} minutes?": _queued_work(history),
    }
    if estimates := _target_estimates(overview["replicas"]):
        answers["What would a token target buy? These are estimates."] = estimates
    print("\n\n".join(question + f"\n{answer}".replace("\n", "\n  ") for question, answer in answers.items()))


def _alert(alert: Any) -> str:
    return one_line(f"{alert['message']} {alert['hold']['remedy']}" if alert.get("hold") else alert["message"], 1000)


def _latency(measured: list[Any]) -> str:
    def median(timed: Any) -> str:
        return f"{timed['p50_ms']:,.0f} ms of {timed['requests']:,} requests" if timed else "none"

    rows = [
        (each["model"], each["measure"].replace("_", " "), median(each["alone"]), median(each["beside_queue"]))
        for each in measured
    ]
    return table(["model", "median", "queue idle", "queue running"], rows) if rows else "There were no live requests."


def _work(overview: Any) -> str:
    queues = [
        f"{each['model']}: {each['backlog']:,} queued" + ", paused" * each["paused"] for each in overview["queues"]
    ]
    replicas = [line for each in overview["replicas"] for line in _replica(each)]
    return "\n".join(queues + (replicas or ["No worker is up."]))


def _replica(replica: Any) -> list[str]:
    """A gateway of an older release reports no role, ranks or transfers."""
    snapshot = replica["snapshot"] or {}
    layout = describe_layout(
        replica.get("role", "both"), snapshot.get("ranks", ()), snapshot.get("expert_parallel", False)
    )
    lines = [f"{replica['name']}{f' ({layout})' if layout else ''}: {replica['sentence']}"]
    if snapshot.get("preemption") == "plugin":
        lines.append("  Slackwater's scheduler plug-in runs inside this vLLM.")
    if (transfers := snapshot.get("transfers")) and (total := sum(transfers["outcomes"].values())):
        moved = f"{transfers['tokens']:,} tokens in {transfers['bytes'] / 2**20:,.0f} MB"
        mean_ms = 1000 * transfers["seconds"] / total
        lines.append(f"  {describe_outcomes(transfers['outcomes'])}; {moved}; {mean_ms:,.0f} ms each")
    return lines


def _target_estimates(replicas: list[Any]) -> str:
    """Empty if no replica has any. A gateway of an older release reports none."""
    rows = [
        (replica["name"], f"{token_ms:,.1f} ms" + " (slack alone)" * (index == 0), round(tokens_per_s))
        for replica in replicas
        if replica["live"] and replica["snapshot"]
        for index, (token_ms, tokens_per_s) in enumerate(replica["snapshot"].get("target_estimates", ()))
    ]
    return table(["replica", "time per live token", "queued tokens/s"], rows) if rows else ""


def describe_layout(role: str, ranks: Sequence[str], expert_parallel: bool) -> str:
    """Empty for a replica that has one rank and no role of its own."""
    parts = [role] if role != "both" else []
    if ranks:
        parts.append(f"{len(ranks)} {'expert' if expert_parallel else 'tensor'}-parallel ranks")
    return ", ".join(parts)


def describe_outcomes(outcomes: Mapping[str, int]) -> str:
    return "KV transfers: " + ", ".join(f"{number:,} {name.replace('_', ' ')}" for name, number in outcomes.items())


def _batches(batches: list[Any]) -> str:
    def row(batch: Any) -> list[str]:
        total, left_s = batch["progress"]["total"], batch["seconds_left"]
        done = f"{total - batch['progress']['pending']:,} of {total:,}"
        state = "held" if batch.get("hold") else "expired" if batch.get("ending") == "expired" else batch["status"]
        return [batch["id"], batch["account"], state, done, "" if left_s is None else duration(left_s)]

    if not batches:
        return "There is none."
    holds = (
        f"{batch['id']}: {describe_hold(hold['message'], hold['remedy'], hold['since'], hold['until'])}"
        for batch in batches
        if (hold := batch.get("hold"))
    )
    header = ["batch", "account", "status", "done", "time left"]
    return "\n".join([table(header, map(row, batches)), *(one_line(each, 1000) for each in holds)])


def _queued_work(history: Any) -> str:
    if history["queued_s"] is None:
        return "No worker has reported."
    work = f"{history['items']:,} items and {history['queued_tokens']:,} tokens"
    return f"{work}, in {duration(history['queued_s'])} on {history['device']}."

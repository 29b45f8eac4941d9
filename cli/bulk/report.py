"""What `slackwater run` tells its user."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from slackwater.cli.bulk.cells import text_of
from slackwater.cli.bulk.job import OWN_SERVER, Job, JobUsage
from slackwater.cli.bulk.tasks import Task
from slackwater.cli.text import dollars, duration, one_line, table
from slackwater.client import Hold

_RATE_OVER_S, _LINE_EVERY_S = 60.0, 15.0


class Status(NamedTuple):
    """What a job is waiting for, if anything."""

    hold: Hold | None = None
    warning: str | None = None
    unreachable: bool = False


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(job: Job, sample: list[int] | None) -> Iterator[Callable[[Status], None]]:
    """A bar in a terminal, and elsewhere a line now and then."""
    console, total = Console(stderr=True), job["rows"] if sample is None else len(sample)
    marks: deque[tuple[float, int]] = deque()
    printed_at, cause, warned = time.monotonic(), "", False

    def on_progress(status: Status) -> None:
        nonlocal printed_at, cause, warned
        now, hold = time.monotonic(), status.hold
        if not status.unreachable and cause != (cause := hold.cause if hold else ""):
            print_status(one_line(str(hold), 1000) if hold else "The job is no longer held.")
            marks.clear()  # The time that it was held says nothing about its pace.
        if status.warning and not warned:
            warned = True
            print_status(one_line(status.warning, 1000))
        if marks and now - marks[-1][0] < 0.25:
            return
        ended, failed = job.counts(sample)
        marks.append((now, ended))
        while len(marks) > 2 and now - marks[1][0] > _RATE_OVER_S:
            marks.popleft()
        rate = (ended - marks[0][1]) / (now - marks[0][0] or 1)
        pace = f"{rate:,.1f} a second, {duration((total - ended) / rate)} left" if rate > 0 else "waiting for results"
        waiting = "waiting for the server" if status.unreachable else cause and f"held: {cause.replace('_', ' ')}"
        line = f"{ended:,} of {total:,} rows, {failed:,} failed, {waiting or pace}"
        bar.update(bar_id, completed=ended, description=line)
        if not console.is_terminal and now - printed_at >= _LINE_EVERY_S:
            printed_at = now
            print_status(line)

    columns = BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        bar_id = bar.add_task("", total=total)
        yield on_progress


def show_sample(job: Job, task: Task, rows: list[int], seconds: float | None) -> None:
    def request_text(request: Any) -> str:
        return text_of(
            request["messages"][-1]["content"]
            if "messages" in request
            else request.get("text") or request.get("prompt") or request
        )

    lines = []
    for outcome in job.outcomes(rows):
        values = outcome.values if len(task.added) > 1 else [outcome.preview]
        cells = [one_line(text_of(value), 60) for value in values or [None] * len(task.added)]
        lines.append(
            [outcome.row + 1, one_line(request_text(job.request_of(outcome.row)), 60), *cells, outcome.error or ""]
        )
    print(table(["row", "request", *(column.name for column in task.added), "error"], lines), flush=True)
    usage, ran = job.usage(), job.rows_counted()
    if ran:
        times = job["rows"] / ran
        prompt, cached, completion = (round(tokens * times) for tokens in usage[:3])
        whole = JobUsage(prompt, cached, completion, None if usage.cost is None else usage.cost * times)
        pace = (
            f" At the sample's pace that is {duration(seconds * job['rows'] / len(rows))}; full batches run faster."
            if seconds
            else ""
        )
        print_status(f"\nEstimate for all {job['rows']:,} rows: {_usage_text(whole)}{pace}")


def show_end(job: Job, written: str) -> None:
    (ended, failed), total = job.counts(), job["rows"]
    print_status(f"Wrote {total:,} rows to {written}: {ended - failed:,} answered, {failed:,} failed.")
    print_status(f"Used {_usage_text(job.usage())}")
    if cut := job.truncated_answers():
        print_status(f"{cut:,} answers were cut short by the limit on tokens.")
    for error, count in job.commonest_errors():
        print_status(f"  {count:,} failed: {one_line(error, 300)}")
    if failed:
        print_status("Add --retry-failed to run only those again.")
    if ended < total:
        ending = "expired" if job["expired"] else "were cancelled"
        print_status(f"{total - ended:,} rows {ending} before they ran. The same command runs them.")


def show_stop(job: Job) -> None:
    print_status(f"\nStopped with {job.counts()[0]:,} of {job['rows']:,} rows done, which are kept.")
    if job["server"] == OWN_SERVER or not job.open_parts():
        print_status(
            f"Nothing is running now. To resume, give the same command. To drop it: slackwater batches delete {job.id}"
        )
    else:
        print_status(
            f"The server goes on. To resume, give the same command. To cancel: slackwater batches cancel {job.id}"
        )


def _usage_text(usage: JobUsage) -> str:
    cached = usage.cached_tokens / (usage.prompt_tokens or 1)
    cost = (
        "The model has no prices, so the cost is unknown"
        if usage.cost is None
        else f"The cost is {dollars(usage.cost)}"
    )
    prompts = f"{usage.prompt_tokens:,} prompt tokens ({cached:.0%} cached)"
    return f"{prompts} and {usage.completion_tokens:,} answer tokens. {cost}."

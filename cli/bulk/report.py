"""What `slackwater run` tells its user."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from slackwater.cli.text import dollars, duration, one_line, table
from slackwater.client.jobs import JobProgress
from slackwater.client.jobs.cells import text_of
from slackwater.client.jobs.job import OWN_SERVER, Job, JobUsage
from slackwater.client.jobs.tasks import Task

_RATE_OVER_S, _LINE_EVERY_S = 60.0, 15.0


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(job: Job, sample: list[int] | None) -> Iterator[Callable[[JobProgress], None]]:
    """A bar in a terminal, and elsewhere a line now and then."""
    console, total = Console(stderr=True), job["rows"] if sample is None else len(sample)
    marks: deque[tuple[float, int]] = deque()
    printed_at, cause, warned, awaited = time.monotonic(), "", False, None

    def on_progress(status: JobProgress) -> None:
        nonlocal printed_at, cause, warned, awaited
        now, hold = time.monotonic(), status.hold
        if not status.unreachable and cause != (cause := hold.cause if hold else ""):
            print_status(one_line(str(hold), 1000) if hold else "The job is no longer held.")
            marks.clear()  # The time that it was held says nothing about its pace.
        if status.warning and not warned:
            warned = True
            print_status(one_line(status.warning, 1000))
        if status.awaited and awaited != (awaited := status.awaited):
            print_status(f"{awaited} has some of these requests on the server already. They are not sent twice.")
        if marks and now - marks[-1][0] < 0.25:
            return
        ended, failed = status.ended, status.failed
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


def show_sample(job: Job, task: Task, rows: list[int]) -> None:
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
        times, seconds = (job["rows"] - (reused := job.count("reused"))) / ran, job.seconds_run()
        prompt, cached, completion = (round(tokens * times) for tokens in usage[:3])
        whole = JobUsage(prompt, cached, completion, None if usage.cost is None else usage.cost * times)
        pace = f" At the sample's pace that is {duration(seconds * times)}; full batches run faster." if seconds else ""
        which = f"the {job['rows'] - reused:,} rows that are not reused" if reused else f"all {job['rows']:,} rows"
        print_status(f"\nEstimate for {which}: {_usage_text(whole)}{pace}")


def show_end(job: Job, task: Task, written: str) -> None:
    (ended, failed), total = job.counts(), job["rows"]
    print_status(f"Wrote {total:,} rows to {written}: {ended - failed:,} answered, {failed:,} failed.")
    if reused := job.count("reused"):
        print_status(f"Reused {reused:,} answers from earlier runs. To run every row, add --fresh.")
    print_status(f"Used {_usage_text(job.usage())}")
    for error, count in job.commonest_errors():
        print_status(f"  {count:,} failed: {one_line(error, 300)}")
    for condition, advice in _advice(task):
        if count := job.count(condition):
            print_status(advice.format(f"{count:,}"))
    if ended < total:
        ending = "expired" if job["expired"] else "were cancelled"
        print_status(f"{total - ended:,} rows {ending} before they ran. The same command runs them.")


def _advice(task: Task) -> Iterator[tuple[str, str]]:
    """What to say of each kind of row that has no whole answer, after a condition for `Job.count`."""
    in_lines = not task.wanted
    more_tokens = "Raise their max_tokens" if in_lines else "Raise --max-tokens"
    yield (
        "cut AND NOT coalesce(too_long, 0)",
        f"{{}} answers were cut short, as the error column says. {more_tokens} to run only those again.",
    )
    shorten = "Shorten them" if in_lines or task.truncate else "Add --truncate to cut them to fit, or shorten them"
    yield "too_long", f"{{}} rows are too long for the model's context. {shorten}; only those will run."
    if task.max_tokens:  # The server does not say which texts it has cut for an embedding.
        yield "truncated AND NOT too_long", "{} rows had their longest cell cut to fit in the model's context."
    yield "error NOTNULL AND NOT cut AND NOT too_long", "Add --retry-failed to run {} failed rows again."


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

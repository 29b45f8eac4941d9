"""`slackwater batches`: the account's batches on the server, and the jobs that `slackwater run` keeps here."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from slackwater.cli.flags import Json, calls_server
from slackwater.cli.text import dollars, one_line, table
from slackwater.core.config import load_settings

if TYPE_CHECKING:
    from slackwater.client import Batch, Client
    from slackwater.client.jobs.job import Job

commands = typer.Typer()

_WHICH = "A batch's id, or a job's, which starts with job-."
_Id = Annotated[str, Argument(metavar="ID", help=_WHICH)]
_Ids = Annotated[list[str], Argument(metavar="ID...", help=_WHICH)]
_TAIL = 10


def _connect(flags: Mapping[str, Any]) -> "Client":
    from slackwater.cli.client import connect

    return connect(load_settings(flags, os.environ))


def _job(flags: Mapping[str, Any], name: str) -> "Job | None":
    from slackwater.client.jobs.job import Job

    return Job.named(load_settings(flags, os.environ).data_dir, name) if name.startswith("job-") else None


def _print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.encode(value).decode(), flush=True)


@commands.callback(invoke_without_command=True)
@calls_server
def _default(context: typer.Context, as_json: Json = False, **flags: Any) -> None:
    """List, show, tail, reorder, cancel and delete batches and jobs. With no subcommand, list the batches."""
    if context.invoked_subcommand is None:
        list_batches(as_json=as_json, **flags)


@commands.command("list")
@calls_server
def list_batches(limit: Annotated[int, Option(min=1)] = 20, as_json: Json = False, **flags: Any) -> None:
    """List the newest batches of the key's account."""
    batches = list(islice(_connect(flags).batches(), limit))
    _print_json(batches) if as_json else print(_batch_table(batches) if batches else "This account has no batches.")


@commands.command()
@calls_server
def jobs(as_json: Json = False, **flags: Any) -> None:
    """List the jobs that `slackwater run` keeps on this machine."""
    from slackwater.client.jobs.job import Job

    used = [(job["used_at"] or 0, job.describe()) for job in Job.all(load_settings(flags, os.environ).data_dir)]
    found = [described for _, described in sorted(used, key=lambda each: -each[0])]
    _print_json(found) if as_json else print(_job_table(found) if found else "There are no jobs here.")


@commands.command()
@calls_server
def show(name: _Id, as_json: Json = False, **flags: Any) -> None:
    """Show the progress, tokens and cost of a batch or a job."""
    if job := _job(flags, name):
        return _print_json(job.describe()) if as_json else print(_job_table([job.describe()]))
    batch = _connect(flags).batch(name)
    _print_json(batch) if as_json else print(_batch_table([batch]))


# So that a negative number is not taken for an option.
@commands.command(context_settings={"ignore_unknown_options": True})
@calls_server
def priority(
    name: _Id,
    priority: Annotated[int, Argument(help="Among the account's batches, the highest runs first.")],
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Change the priority of a batch that has not ended, or of a job's."""
    client, batch_ids = _connect(flags), [name]
    if job := _job(flags, name):
        job.update(priority=priority)
        batch_ids = [part.batch for part in job.open_parts() if part.batch and not client.batch(part.batch).ended_at]
    batches = [client.set_priority(batch_id, priority) for batch_id in batch_ids]
    _print_json(batches) if as_json else print(_batch_table(batches) if batches else "Nothing is waiting.")


@commands.command()
@calls_server
def tail(
    name: _Id,
    follow: Annotated[bool, Option(help="Go on until it ends.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
    **flags: Any,
) -> None:
    """Print results as they finish: all of a batch's, or a job's from its last ten."""
    if job := _job(flags, name):
        for row, answer, error in _job_results(job, follow):
            line = {"row": row + 1, "answer": answer, "error": error}
            _print_json(line) if as_json else print(_line(row + 1, answer, error), flush=True)
        return
    for result in _connect(flags).results(name, follow=follow):
        answer, label = result.answer, result.external_reference or result.index
        output = answer.text or answer.tool_calls or answer.response or answer.data
        _print_json(result) if as_json else print(
            _line(label, output, result.error and result.error.message), flush=True
        )


@commands.command()
@calls_server
def cancel(names: _Ids, as_json: Json = False, **flags: Any) -> None:
    """Stop what has not run. Finished results are kept."""
    from slackwater.client.jobs import cancellation

    batches = []
    for name in names:
        if job := _job(flags, name):
            batches += cancellation.cancel(job, lambda: _connect(flags))
        else:
            batches.append(_connect(flags).cancel(name))
    _print_json(batches) if as_json else print(_batch_table(batches) if batches else "Nothing was running.")


@commands.command()
@calls_server
def delete(names: _Ids, as_json: Json = False, **flags: Any) -> None:
    """Cancel batches or jobs, and remove their prompts and results."""
    from slackwater.client.jobs import cancellation

    for name in names:
        if job := _job(flags, name):
            cancellation.delete(job, lambda: _connect(flags))
        else:
            _connect(flags).delete(name)
        _print_json({"id": name, "deleted": True}) if as_json else print(f"Deleted {name}.")


def _job_results(job: "Job", follow: bool) -> Iterator[tuple[int, Any, str | None]]:
    seen = max(job.last_arrival() - _TAIL, 0)
    while True:
        running = follow and job.is_running()
        for arrival, outcome in job.arrivals(seen):
            seen = arrival
            yield outcome.row, outcome.preview, outcome.error
        if not running:
            return
        time.sleep(0.5)


def _line(label: object, answer: object, error: object) -> str:
    return one_line(f"{label}  failed: {error}" if error else f"{label}  {answer}", 400)


def _batch_table(batches: Sequence["Batch"]) -> str:
    def row(batch: "Batch") -> list[object]:
        progress, created = batch.progress, f"{batch.created_at.astimezone():%Y-%m-%d %H:%M}"
        counts = progress.total, progress.succeeded, progress.failed, batch.usage.total_tokens
        status = "held" if batch.hold else "expired" if batch.expired else batch.status
        return [batch.id, batch.model, created, status, *counts, dollars(batch.cost), batch.priority]

    header = ["id", "model", "created", "status", "items", "succeeded", "failed", "tokens", "cost", "priority"]
    notes = (one_line(f"{each.id}: {note}", 1000) for each in batches for note in (each.hold, each.warning) if note)
    return "\n".join([table(header, map(row, batches)), *notes])


def _job_table(described: Sequence[Mapping[str, Any]]) -> str:
    names = ["id", "input", "model", "state", "rows", "succeeded", "failed", "reused", "tokens"]
    return table([*names, "cost"], ([*(job[name] for name in names), dollars(job["cost"])] for job in described))

"""One `slackwater run`, from its checks to its output."""

import shutil
import signal
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import typer

from slackwater.cli.bulk import report
from slackwater.cli.bulk.job import OWN_SERVER, Job
from slackwater.cli.bulk.report import Status, print_status
from slackwater.cli.bulk.runner import JobRunner
from slackwater.cli.bulk.servers import choose_model, own_server, running_server
from slackwater.cli.bulk.staging import stage, table_of
from slackwater.cli.bulk.tables import ReadOptions, kind_of
from slackwater.cli.bulk.tasks import EmbeddingTask, PromptTask, Task, TaskOptions
from slackwater.cli.bulk.writers import Column, check_output, write
from slackwater.cli.config import flag_of
from slackwater.client import ApiError, Client
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

SOME_FAILED, INTERRUPTED = 3, 130


@dataclass(frozen=True, slots=True)
class RunOptions:
    file: Path
    out: Path | None
    task_options: TaskOptions
    read_options: ReadOptions
    model: str | None
    sample: int | None
    yes: bool
    retry_failed: bool
    batch_rows: int
    attaches: bool
    """Whether --attach was given as a flag. An attachment in the settings may belong to the running server."""
    schedule: dict[str, Any]
    """The arguments of `Client.submit` that say when the rows run."""


def run_file(settings: Settings, options: RunOptions) -> int:
    """Returns the exit status."""
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) is not signal.SIG_IGN:  # as under nohup
            signal.signal(each, signal.default_int_handler)
    task, job = _task(options), None
    if not options.file.is_file():
        raise SlackwaterError(f"There is no file {options.file}.")
    if options.out:
        check_output(options.out, options.file, task.added)
    elif not options.sample or options.yes:
        raise SlackwaterError("Name the file to write with -o, such as -o answers.csv.")
    try:
        client = None if options.attaches else running_server(settings)

        def choose(earlier: str | None) -> str:
            return choose_model(client, settings, options.model or task.model, task.capability, earlier)

        job = stage(settings, options.file, options.out, task, options.read_options, choose)
        with job.lock():
            return _run(settings, options, task, job, client)
    except (KeyboardInterrupt, typer.Abort):
        report.show_stop(job) if job else print_status("\nStopped before anything was queued.")
        return INTERRUPTED
    except (sqlite3.OperationalError, OSError) as error:
        raise SlackwaterError(f"Cannot keep the job in {settings.data_dir} ({error}); make room there.") from None
    except UnicodeError:
        raise SlackwaterError("A flag's text is not valid UTF-8; type it again.") from None


def _task(options: RunOptions) -> Task:
    task_options = options.task_options
    task: Task
    if task_options.embed is not None:
        task, takes, what = EmbeddingTask(task_options.embed, task_options), {"embed", "truncate"}, "--embed"
    elif task_options.prompt is not None:
        task, what = PromptTask(task_options.prompt, task_options), "--prompt"
        takes = {"prompt", "system", "schema", "max_tokens", "temperature"}
    elif kind_of(options.file) == "jsonl":
        from slackwater.cli.bulk.lines import RequestLinesTask

        task, takes, what = RequestLinesTask(), set(), "a file of requests"
    else:
        raise SlackwaterError("Say what to do with each row: --prompt 'Classify: {a column}', or --embed COLUMN.")
    for field in fields(task_options):
        if field.name not in takes and getattr(task_options, field.name) != field.default:
            both = " To do both, run one on the other's output." * (field.name == "prompt")
            raise SlackwaterError(f"{flag_of(field.name)} does not go with {what}; leave it out.{both}")
    return task


def _run(settings: Settings, options: RunOptions, task: Task, job: Job, client: Client | None) -> int:
    if options.retry_failed and not job["server"]:
        shutil.rmtree(job.folder)
        changed = "A changed file, prompt, schema or model is a new job"
        raise SlackwaterError(f"This job has not run, so it has no failed rows. {changed}; leave --retry-failed out.")
    job.update(input=str(options.file.resolve()), output=str(options.out.resolve()) if options.out else None)
    _warn_of_other_jobs(settings, job, client)
    (ended, failed), total = job.counts(), job["rows"]
    done = f", of which {ended:,} are done" * bool(job["server"])
    print_status(
        f"{job.id}: {total:,} rows{done}, on {job['model']}. To watch the answers: slackwater batches tail {job.id}"
    )
    sample = job.sample(options.sample) if options.sample else None
    if ended < total or job.open_parts() or (failed and options.retry_failed):
        with _server(settings, job, client) as (client, check):
            runner = JobRunner(job, task, client, options.batch_rows, options.schedule)
            if sample is not None:
                began, is_new = time.monotonic(), not job.counts(sample)[0]
                _follow(runner, job, sample, options.retry_failed, check)
                report.show_sample(job, task, sample, time.monotonic() - began if is_new else None)
                if not _confirm_full_run(options, total):
                    return SOME_FAILED if job.counts(sample)[1] else 0
            _follow(runner, job, None, options.retry_failed, check)
    elif sample:
        report.show_sample(job, task, sample, None)
    if not job.open_parts():
        shutil.rmtree(job.folder / "server", ignore_errors=True)
    if options.out:
        answers = ([*(each.values or [None] * len(task.added)), each.error] for each in job.outcomes())
        write(options.out, table_of(job, task, options.read_options), [*task.added, Column("error")], answers)
        report.show_end(job, str(options.out))
    return 0 if job.counts() == (total, 0) else SOME_FAILED


def _follow(
    runner: JobRunner, job: Job, sample: list[int] | None, retry_failed: bool, check: Callable[[], None]
) -> None:
    with report.progress(job, sample) as show:

        def on_progress(status: Status) -> None:
            check()
            show(status)

        runner.run(sample, retry_failed, on_progress)


def _confirm_full_run(options: RunOptions, total: int) -> bool:
    if options.yes or (options.out and sys.stdin.isatty() and typer.confirm(f"Run all {total:,} rows?", err=True)):
        return True
    print_status("To run every row, give the same command without --sample. These rows will not run again.")
    return False


@contextmanager
def _server(settings: Settings, job: Job, client: Client | None) -> Iterator[tuple[Client, Callable[[], None]]]:
    """Yield the job's client, and a function that raises if the server has died.

    Unfinished work stays with the server that has it, so that no row runs twice.
    """
    if job.open_parts() and job["server"] == OWN_SERVER:
        client = None
    elif job.open_parts() and (client is None or client.url != job["server"]):
        fix = f"start it or set SLACKWATER_URL to it, or start again after removing {job.folder}"
        raise SlackwaterError(f"{job.id} has unfinished work on the server at {job['server']}; {fix}.")
    job.update(server=client.url if client else OWN_SERVER)
    if client:
        yield client, lambda: None
        return
    print_status("Starting a server for this job. A first start downloads the model, and can take a few minutes.")
    with own_server(settings, job["model"], job.folder) as server:
        yield server.client, server.check


def _warn_of_other_jobs(settings: Settings, job: Job, client: Client | None) -> None:
    for other in Job.all(settings):
        same_file = other["input"] == job["input"] or (job["output"] and other["output"] == job["output"])
        if other.id == job.id or not same_file:
            continue
        pending = 0
        for part in other.open_parts() if client and other["server"] == client.url else ():
            with suppress(ApiError):
                pending += client.batch(part.batch).progress.pending if client and part.batch else 0
        if pending:
            print_status(
                f"{other.id}, with another prompt, schema, model or file, is still running: {pending:,} rows to go."
            )
            print_status(f"It is separate from this job. To cancel it: slackwater batches cancel {other.id}")
        elif other.is_running():
            print_status(
                f"{other.id}, with another prompt, schema, model or file, is still running in another terminal."
            )

"""One `slackwater run`, from its checks to its output."""

import shutil
import signal
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import typer

from slackwater.cli.bulk import report
from slackwater.cli.bulk.files import stage_files, write_output
from slackwater.cli.bulk.lines import RequestLinesTask
from slackwater.cli.bulk.locations import Inputs, Output
from slackwater.cli.bulk.report import print_status
from slackwater.cli.bulk.schemas import read_schema
from slackwater.cli.bulk.servers import choose_model, own_origin, own_server, running_server
from slackwater.cli.bulk.tables import ReadOptions
from slackwater.cli.bulk.writers import check_output
from slackwater.cli.installation import require_server
from slackwater.client import ApiError, Client
from slackwater.client.jobs import EmbeddingTask, Job, JobProgress, PromptTask, Task, reuse
from slackwater.client.jobs.job import OWN_SERVER
from slackwater.client.jobs.rows import use_server
from slackwater.client.jobs.runner import JobRunner, prepare
from slackwater.core.config import flag_of
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

SOME_FAILED, INTERRUPTED = 3, 130


@dataclass(frozen=True, slots=True)
class TaskOptions:
    prompt: str | None = None
    system: str | None = None
    schema: Path | None = None
    embed: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    truncate: bool = False


@dataclass(frozen=True, slots=True)
class RunOptions:
    files: list[str]
    out: str | None
    task_options: TaskOptions
    read_options: ReadOptions
    model: str | None
    sample: int | None
    yes: bool
    retry_failed: bool
    fresh: bool
    batch_rows: int
    attaches: bool
    """Whether --attach was given as a flag. An attachment in the settings may belong to the running server."""
    schedule: dict[str, Any]
    """The arguments of `Client.submit` that say when the rows run."""


def run_file(settings: Settings, options: RunOptions) -> int:
    """Returns the exit status."""
    for each in signal.Signals:  # Windows has no SIGHUP, and nohup ignores it.
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, signal.default_int_handler)
    job = None
    try:
        inputs = Inputs(options.files)
        task = _task(options.task_options, inputs.kind)
        if out := Output(options.out, inputs) if options.out else None:
            check_output(Path(out.paths[0]), task.added)
        elif not options.sample or options.yes:
            raise SlackwaterError("Name the file to write with -o, such as -o answers.csv.")
        client = None if options.attaches else running_server(settings)

        def choose(earlier: str | None) -> str:
            return choose_model(client, settings, options.model or task.model, task.capability, earlier)

        def origin_of(model: str) -> str:
            return reuse.origin_of(client) if client else own_origin(settings, model)

        job = stage_files(settings, inputs, out, task, options.read_options, choose, origin_of)
        with job.lock():
            needs_server = prepare(job, task, fresh=options.fresh, retry_failed=options.retry_failed)
            if job["server"] or job.count("reused") or not options.retry_failed:
                _announce(settings, job, inputs, out, client)
                status = _run(settings, options, task, job, client, needs_server)
                if status is None and out:
                    write_output(job, inputs, out, task, options.read_options)
                    report.show_end(job, task, out.location.shown)
                reuse.prune(settings.data_dir)
                return _exit_status(job) if status is None else status
        job.remove()
        changed = "With a changed prompt, schema or model, every row runs"
        raise SlackwaterError(f"This job has not run, so it has no failed rows. {changed}; leave --retry-failed out.")
    except (KeyboardInterrupt, typer.Abort):
        report.show_stop(job) if job else print_status("\nStopped before anything was queued.")
        return INTERRUPTED
    except (sqlite3.OperationalError, OSError) as error:
        raise SlackwaterError(f"Cannot keep the job in {settings.data_dir} ({error}); make room there.") from None
    except UnicodeError:
        raise SlackwaterError("A flag's text is not valid UTF-8; type it again.") from None
    finally:
        if job:
            job.close()


def _task(task_options: TaskOptions, input_kind: str) -> Task:
    task: Task
    if task_options.embed is not None:
        task = EmbeddingTask(task_options.embed, truncate=task_options.truncate)
        takes, what = {"embed", "truncate"}, "--embed"
    elif task_options.prompt is not None:
        task = PromptTask(
            task_options.prompt,
            system=task_options.system,
            schema=read_schema(task_options.schema) if task_options.schema else None,
            max_tokens=task_options.max_tokens,
            temperature=task_options.temperature,
            truncate=task_options.truncate,
        )
        takes, what = {"prompt", "system", "schema", "max_tokens", "temperature", "truncate"}, "--prompt"
    elif input_kind == "jsonl":
        task, takes, what = RequestLinesTask(), set(), "a file of requests"
    else:
        raise SlackwaterError("Say what to do with each row: --prompt 'Classify: {a column}', or --embed COLUMN.")
    for field in fields(task_options):
        if field.name not in takes and getattr(task_options, field.name) != field.default:
            both = " To do both, run one on the other's output." * (field.name == "prompt")
            raise SlackwaterError(f"{flag_of(field.name)} does not go with {what}; leave it out.{both}")
    return task


def _announce(settings: Settings, job: Job, inputs: Inputs, out: Output | None, client: Client | None) -> None:
    job.update(input=inputs.name, output=out.location.name if out else None)
    ended, reused = job.counts()[0], job.count("reused")
    done = f", of which {ended:,} are done" if job["server"] else f", of which {reused:,} are reused" * bool(reused)
    watch = f"To watch the answers: slackwater batches tail {job.id}"
    print_status(f"{job.id}: {job['rows']:,} rows{done * (not job['start_over'])}, on {job['model']}. {watch}")
    _warn_of_other_jobs(settings, job, client)
    if out and out.exists():
        print_status(
            f"{out.location.shown} exists, and will be replaced when the job ends. To keep it, give another -o."
        )


def _run(
    settings: Settings, options: RunOptions, task: Task, job: Job, client: Client | None, needs_server: bool
) -> int | None:
    """Returns an exit status if the user stops after the sample."""
    sample = job.sample(options.sample) if options.sample else None
    if needs_server:
        with _server(settings, job, client) as (client, check):
            runner = JobRunner(job, task, client, options.batch_rows, options.schedule)
            if sample is not None:
                _follow(runner, job, sample, options.retry_failed, check)
                report.show_sample(job, task, sample)
                if not _confirm_full_run(options, job["rows"]):
                    return SOME_FAILED if job.counts(sample)[1] else 0
            _follow(runner, job, None, options.retry_failed, check)
    elif sample:
        report.show_sample(job, task, sample)
    if not job.open_parts():
        shutil.rmtree(job.folder / "server", ignore_errors=True)
    return None


def _exit_status(job: Job) -> int:
    return 0 if job.count("error IS NULL") == job["rows"] else SOME_FAILED


def _follow(
    runner: JobRunner, job: Job, sample: list[int] | None, retry_failed: bool, check: Callable[[], None]
) -> None:
    with report.progress(job, sample) as show:

        def on_progress(status: JobProgress) -> None:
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
    if client is None:
        require_server("No server is running here, and SLACKWATER_URL names none. Starting one")
    url, origin = (client.url, reuse.origin_of(client)) if client else (OWN_SERVER, own_origin(settings, job["model"]))
    use_server(job, url, origin)
    if client:
        yield client, lambda: None
        return
    print_status("Starting a server for this job. A first start downloads the model, and can take a few minutes.")
    with own_server(settings, job["model"], job.folder) as server:
        yield server.client, server.check


def _warn_of_other_jobs(settings: Settings, job: Job, client: Client | None) -> None:
    for other in Job.all(settings.data_dir):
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
            print_status(f"To cancel it: slackwater batches cancel {other.id}")
        elif other.is_running():
            print_status(
                f"{other.id}, with another prompt, schema, model or file, is still running in another terminal."
            )

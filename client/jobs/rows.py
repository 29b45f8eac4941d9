"""A job for rows that a program has, from start to end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from slackwater.client.api import Client
from slackwater.client.jobs import reuse
from slackwater.client.jobs.job import OWN_SERVER, Job
from slackwater.client.jobs.runner import BATCH_ROWS, JobProgress, JobRunner, prepare
from slackwater.client.jobs.staging import stage, staging_folder
from slackwater.client.jobs.tasks import Task
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings


@contextmanager
def run_rows(
    client: Client,
    model: str,
    task: Task,
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
    *,
    data_dir: Path,
    name: str = "rows",
    fresh: bool = False,
    retry_failed: bool = False,
    batch_rows: int = BATCH_ROWS,
    priority: int | None = None,
    not_before: datetime | str | None = None,
    completion_window: str | None = None,
    on_progress: Callable[[JobProgress], None] = lambda _: None,
) -> Iterator[Job]:
    """Run every row that has no kept answer, and yield the ended job. The same call resumes after an interrupt.

    `name` stands for the input in the list of jobs.
    """
    task.bind(columns)
    origin, max_bytes = reuse.origin_of(client), Settings().max_request_mb << 20
    with staging_folder(data_dir) as folder:
        job = stage(folder, task, enumerate(rows, 1), lambda _: model, lambda _: origin, max_bytes)
    with closing(job), job.lock():
        job.update(input=name)
        if prepare(job, task, fresh=fresh, retry_failed=retry_failed):
            use_server(job, client.url, origin)
            start = not_before.isoformat() if isinstance(not_before, datetime) else not_before
            schedule = {"priority": priority, "not_before": start, "completion_window": completion_window}
            JobRunner(job, task, client, batch_rows, schedule).run(None, retry_failed, on_progress)
        else:
            on_progress(JobProgress(job["rows"], *job.count_since(0, None)[1:]))
        reuse.prune(data_dir)
        yield job


def use_server(job: Job, url: str, origin: str) -> None:
    """Record where the job runs. Unfinished work stays with the server that has it, so that no row runs twice."""
    if job.open_parts() and job["server"] not in (url, OWN_SERVER):
        fix = f"start it or set SLACKWATER_URL to it, or start again after removing {job.folder}"
        raise SlackwaterError(f"{job.id} has unfinished work on the server at {job['server']}; {fix}.")
    job.update(server=url)
    if origin != job["origin"]:
        job.update(reuse_key=None)  # Its answers will be of two origins, so no other job may take them.

"""From a file to its job. Every row is read and checked before anything is queued."""

import gc
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil

from slackwater.cli import data_dir
from slackwater.cli.bulk.job import Job, jobs_folder
from slackwater.cli.bulk.report import print_status
from slackwater.cli.bulk.tables import ReadOptions, Table, open_table
from slackwater.cli.bulk.tasks import Fields, RowFailed, Task
from slackwater.cli.bulk.writers import check_row
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings


def stage(
    settings: Settings,
    file: Path,
    out: Path | None,
    task: Task,
    read_options: ReadOptions,
    choose_model: Callable[[str | None], str],
) -> Job:
    """Return the job that the same command created before, or a new one.

    The job works from a copy of the file, so that editing the original cannot put answers beside the wrong rows.
    """
    data_dir.create(settings)
    jobs_folder(settings).mkdir(mode=0o700, exist_ok=True)
    for left in jobs_folder(settings).glob("new-*-*"):  # left by a command that was killed
        if not psutil.pid_exists(int(left.name.split("-")[1])):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"new-{os.getpid()}-", dir=jobs_folder(settings)) as temporary:
        (folder := Path(temporary) / "job" / "input").mkdir(parents=True)
        try:
            copy = Path(shutil.copyfile(file, folder / file.name))
        except OSError as error:
            raise SlackwaterError(f"Cannot read {file}: {error.strerror or 'it is not a plain file'}.") from None
        table = open_table(copy, task.wanted, read_options)
        task.bind(table.columns)
        with copy.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256")
        with closing(Job(folder.parent)) as job:
            rows = job.fill(_requests(table, task, out, settings.max_request_mb << 20, digest.update))
            if not rows:
                raise SlackwaterError(f"{file.name} has no rows under its header.")
            for notice in table.notices.values():
                print_status(notice)
            digest.update(json.dumps(task.identity).encode())
            alike = (each for each in Job.all(settings) if each["digest"] == digest.hexdigest())
            model = choose_model(next((each["model"] for each in alike), None))
            job.update(rows=rows, model=model, copy=file.name, digest=digest.hexdigest())
        digest.update(model.encode())
        final = jobs_folder(settings) / f"job-{digest.hexdigest()[:12]}"
        if not final.exists():
            with suppress(FileExistsError):
                folder.parent.rename(final)
    return Job(final)


def table_of(job: Job, task: Task, read_options: ReadOptions) -> Table:
    gc.collect()  # A workbook that was read for staging still holds all its text, in reference cycles.
    return open_table(job.folder / "input" / job["copy"], task.wanted, read_options)


def _requests(
    table: Table, task: Task, out: Path | None, max_bytes: int, update_hash: Callable[[bytes], None]
) -> Iterator[Fields | str]:
    """The requests are hashed too, because the same file read another way is another job."""
    for count, (number, cells) in enumerate(table.rows()):
        if out:
            check_row(out, count, number, cells)
        try:
            request = task.request(number, cells)
            update_hash(encoded := json.dumps(request, ensure_ascii=False).encode())
            if len(encoded) > max_bytes:
                raise RowFailed(f"The row is past the limit of {max_bytes >> 20} MB for one request.")
            yield request
        except RowFailed as failure:
            update_hash(b"failed")
            yield str(failure)

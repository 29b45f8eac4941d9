"""From input files to their job, and from the job to its output files."""

import gc
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from slackwater.cli.bulk.datasets import open_dataset, open_file
from slackwater.cli.bulk.locations import Inputs, Output
from slackwater.cli.bulk.report import print_status
from slackwater.cli.bulk.tables import ReadOptions, Rows
from slackwater.cli.bulk.writers import check_row, write
from slackwater.client.jobs import Column, Job, Task
from slackwater.client.jobs.staging import NoRows, stage, staging_folder
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

CUT_SHORT = "The answer was cut short by the limit on tokens."


def stage_files(
    settings: Settings,
    inputs: Inputs,
    out: Output | None,
    task: Task,
    read_options: ReadOptions,
    choose_model: Callable[[str | None], str],
    origin_of: Callable[[str], str],
) -> Job:
    """The job works from a copy of the files, so that editing them cannot put answers beside the wrong rows."""
    names, digest = [file.name for file in inputs.files], hashlib.sha256()
    to_workbook = bool(out and out.paths[0].lower().endswith(".xlsx"))

    def rows(folder: Path) -> Rows:
        table = open_dataset(folder, names, task.wanted, read_options)
        task.bind(table.columns)
        for count, (number, cells) in enumerate(table.rows()):
            if to_workbook:
                check_row(count, number, table.columns, cells)
            yield number, cells
        for notice in table.notices.values():
            print_status(notice)
        del table
        gc.collect()  # A workbook holds its file open, and all its text, in reference cycles.

    with staging_folder(settings.data_dir) as folder:
        for file in inputs.files:
            file.copy_to(folder / "input")
            with (folder / "input" / file.name).open("rb") as copy:
                while block := copy.read(1 << 20):
                    digest.update(block)
                if not inputs.is_one_file:
                    digest.update(json.dumps([file.name, copy.tell()]).encode())
        with closing(Job(folder)) as staged:
            staged.update(copy=names[0], copies=names)
        try:
            max_bytes = settings.max_request_mb << 20
            return stage(folder, task, rows(folder / "input"), choose_model, origin_of, max_bytes, digest)
        except NoRows:
            raise SlackwaterError(f"{names[0]} has no rows under its header.") from None


def write_output(job: Job, inputs: Inputs, out: Output, task: Task, read_options: ReadOptions) -> None:
    def answers() -> Iterator[list[Any]]:
        for each in job.outcomes():
            yield [*(each.values or [None] * len(task.added)), each.error or (CUT_SHORT if each.cut else None)]

    for left in job.folder.glob("output-*"):  # left by a command that was killed
        shutil.rmtree(left)
    folder, names, added = job.folder / "input", job["copies"] or [job["copy"]], [*task.added, Column("error")]
    if out.is_one_file:
        with out.writing(out.paths[0], job.folder) as path:
            write(path, open_dataset(folder, names, task.wanted, read_options), added, answers())
        return
    remaining = answers()
    for name, file in zip(names, inputs.files, strict=True):
        table = open_file(folder, name, task.wanted, read_options)
        with out.writing(out.path_for(file.name), job.folder) as path:
            write(path, table, added, islice(remaining, sum(1 for _ in table.rows())))

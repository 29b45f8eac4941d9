"""From rows to their job. Every row is read and checked before anything is queued."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from slackwater.client.jobs import reuse
from slackwater.client.jobs.job import OWN_SERVER, Job, RowRequest, jobs_folder
from slackwater.client.jobs.tasks import EmbeddingTask, PromptTask, RowFailed, Task
from slackwater.core.errors import SlackwaterError

_ABANDONED_AFTER_S = 60
_encode = json.JSONEncoder(ensure_ascii=False).encode


class NoRows(SlackwaterError):
    pass


@contextmanager
def staging_folder(data_dir: Path) -> Iterator[Path]:
    """An empty folder for `stage` to make a job of. It is removed if no new job comes of it."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    jobs_folder(data_dir).mkdir(mode=0o700, exist_ok=True)
    for left in jobs_folder(data_dir).glob("new-*-*"):  # left by a command that was killed
        with suppress(OSError):  # That includes a lock that is held.
            if time.time() - left.stat().st_mtime > _ABANDONED_AFTER_S:
                with FileLock(left / "lock", timeout=0):
                    shutil.rmtree(left / "job", ignore_errors=True)
                shutil.rmtree(left)
    with (
        tempfile.TemporaryDirectory(prefix=f"new-{os.getpid()}-", dir=jobs_folder(data_dir)) as temporary,
        FileLock(Path(temporary) / "lock"),
    ):
        (folder := Path(temporary) / "job").mkdir()
        yield folder


def stage(
    folder: Path,
    task: Task,
    rows: Iterable[tuple[int, Sequence[Any]]],
    choose_model: Callable[[str | None], str],
    origin_of: Callable[[str], str],
    max_request_bytes: int,
    input_digest: "hashlib._Hash | None" = None,
) -> Job:
    """Return the job that the same rows and task made before, or a new one.

    `rows` are each row's number, for messages, and its cells. `choose_model` is given the model of such an earlier
    job. `origin_of` says where the chosen model's answers will come from.
    """
    jobs, digest = folder.parent.parent, input_digest or hashlib.sha256()
    with closing(Job(folder)) as staged:
        if not (count := staged.fill(_requests(rows, task, max_request_bytes, digest.update))):
            raise NoRows("There are no rows.")
        digest.update(json.dumps(task.identity).encode())
        same_rows = (each for each in Job.all(jobs.parent) if each["digest"] == digest.hexdigest())
        alike = [(each["used_at"] or 0, each["model"]) for each in same_rows]
        origin = origin_of(model := choose_model(max(alike)[1] if alike else None))
        staged.update(rows=count, digest=digest.hexdigest(), model=model)
        digest.update(model.encode())
        if _is_from_elsewhere(final := jobs / f"job-{digest.hexdigest()[:12]}", origin):
            digest.update(origin.encode())
            final = jobs / f"job-{digest.hexdigest()[:12]}"
        if final.exists():
            with closing(Job(final)) as earlier:
                if not earlier["used_at"]:
                    earlier.copy_digests(staged)
    try:
        folder.rename(final)
    except OSError:
        if not final.exists():
            raise
    job = Job(final)
    if not job["origin"]:
        # An earlier release kept only the server. Answers whose origin is not known are not lent to other jobs.
        known = job["server"] in (None, origin.partition(" ")[0])
        job.update(origin=origin, reuse_key=reuse.reuse_key(origin, model, task) if known else None)
    job.update(used_at=time.time())
    return job


def _is_from_elsewhere(folder: Path, origin: str) -> bool:
    """Whether the job in `folder` has another server's or account's answers.

    A job that has rows on a server stays with it. Nor does a job change because the local server was started or
    stopped, which makes `slackwater run` use that one or its own.
    """
    if not folder.exists():
        return False
    with closing(Job(folder)) as job:
        earlier = job["origin"] or origin
        if job.open_parts() and job["server"] not in (OWN_SERVER, origin.partition(" ")[0]):
            return False
        started_or_stopped = OWN_SERVER in (earlier, origin) and "://" in earlier + origin
        return not (started_or_stopped or reuse.may_be_same_origin(earlier, origin))


def _requests(
    rows: Iterable[tuple[int, Sequence[Any]]], task: Task, max_bytes: int, update_hash: Callable[[bytes], None]
) -> Iterator[RowRequest | str]:
    """The requests are hashed into the job's id, because the same file read another way is another job."""
    for number, cells in rows:
        try:
            text = _encode(request := task.request(number, cells))
            update_hash(encoded := text.encode())
            # Join accents to their letters, which macOS keeps apart. This comes after the hash, so that a job of
            # release 73b6fa9, which sent text as it was, keeps its id.
            if not text.isascii() and isinstance(task, PromptTask | EmbeddingTask):
                cells = [unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell for cell in cells]
                text = _encode(request := task.request(number, cells))
            if len(encoded) > max_bytes:
                raise RowFailed(f"The row is past the limit of {max_bytes >> 20} MB for one request.")
            yield RowRequest(text, task.row_key(request, text), task.longest_cell(cells))
        except RowFailed as failure:
            update_hash(b"failed")
            yield str(failure)

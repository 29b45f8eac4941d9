"""Runs a job on a server until its rows have ended."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from slackwater.client.api import Client
from slackwater.client.jobs import reuse
from slackwater.client.jobs.cancellation import cancel_parts
from slackwater.client.jobs.job import OWN_SERVER, Job, JobBusy
from slackwater.client.jobs.parts import collect, submit
from slackwater.client.jobs.tasks import Task
from slackwater.client.transport import ApiError, Unreachable
from slackwater.client.types import Hold

BATCH_ROWS = 20_000
_POLL_S = 0.5
_STATUS_EVERY_S = 2.0
_CUT_AT_A_LOWER_LIMIT = "cut AND NOT too_long AND max_tokens < ?"
_CONFLICT, _OVER_QUOTA = 409, 429


class JobProgress(NamedTuple):
    total: int
    ended: int
    """Rows that have an answer or an error. That includes the `failed` and the `reused`."""
    failed: int
    reused: int
    hold: Hold | None = None
    warning: str | None = None
    unreachable: bool = False
    awaited: str | None = None
    """The id of an earlier job that has some of the same requests on the server."""


def prepare(job: Job, task: Task, *, fresh: bool, retry_failed: bool) -> bool:
    """Decide which rows must run, and take other jobs' answers. Returns whether a server is needed."""
    reuse.stop_awaiting(job)
    if fresh and not (job["fresh"] and job.counts()[0] < job["rows"]):  # An unfinished fresh run is resumed.
        job.update(fresh=True, start_over=True)
    job.reset(_CUT_AT_A_LOWER_LIMIT, task.max_tokens)
    reuse.take_all_answers(job, task)
    ended, failed = job.counts()
    again = job["start_over"] or (retry_failed and failed) or (task.truncate and job.count("too_long"))
    return bool(ended < job["rows"] or job.open_parts() or again)


class JobRunner:
    def __init__(self, job: Job, task: Task, client: Client, batch_rows: int, schedule: dict[str, Any]) -> None:
        self._job, self._task, self._client, self._batch_rows = job, task, client, batch_rows
        self._schedule = schedule
        self._hold: Hold | None = None
        self._warning: str | None = None
        self._status_at = 0.0
        self._awaited: dict[Path, int] = {}
        """The folder of each job whose rows are awaited, and the last of its arrivals that was taken."""

    def run(self, only_rows: list[int] | None, retry_failed: bool, on_progress: Callable[[JobProgress], None]) -> None:
        """Run `only_rows`, or all rows, until they have ended or been cancelled. `on_progress` is called often."""
        job, self._only_rows, self._on_progress = self._job, only_rows, on_progress
        self._recount()
        if job["start_over"]:
            self._retry_outages(self._start_over)
        self._retry_outages(self._catch_up)
        job.update(cancelled=False, expired=False)  # Rows that ended in either way are submitted again.
        if self._schedule["priority"] is not None:
            self._retry_outages(self._change_priority)
        if retry_failed:
            job.reset("error NOTNULL")
            self._recount()
        self._retry_outages(self._await_other_jobs)
        self._retry_outages(self._run_again)
        while self._retry_outages(self._step) or self._retry_outages(self._run_again):
            pass
        self._report()

    def _start_over(self) -> bool:
        cancel_parts(self._job, lambda: self._client)
        for part in self._job.open_parts():
            self._job.close_part(part, None)
        self._job.start_over()
        self._job.update(start_over=False)
        self._recount()
        return True

    def _run_again(self) -> bool:
        """Reset the rows that can do better: cut at a lower limit, or too long. Return whether there are any."""
        job, task, count = self._job, self._task, 0
        if not job["cancelled"]:
            count = job.reset(_CUT_AT_A_LOWER_LIMIT, task.max_tokens)
            if task.truncate and job.count("too_long"):
                lengths = [model.context_length for model in self._client.models() if model.name == job["model"]]
                count += job.reset_too_long(task, max(lengths, default=1 << 20))
        self._recount()
        return bool(count)

    def _await_other_jobs(self) -> bool:
        """Fetch what earlier jobs have finished on the server, and await their other rows that equal ours.

        Rows are not awaited for a sample, nor from a batch with another schedule, which may run much later.
        """
        job, schedule = self._job, self._schedule | {"priority": self._job["priority"]}
        for donor in reuse.donors(job) if job["server"] != OWN_SERVER else ():
            if donor.open_parts() and donor["server"] == job["server"]:
                while self._collect_for(donor):
                    self._report()
                after = donor.last_arrival()
                for part in donor.open_parts() if self._only_rows is None else ():
                    alike = all(donor.schedule_of(part).get(name) == value for name, value in schedule.items())
                    if part.batch and alike and reuse.await_rows(job, donor, part.id):
                        self._awaited[donor.folder] = after
                reuse.take_answers(job, donor, self._task)
        return True

    def _collect_for(self, donor: Job) -> bool:
        """If the other job is being run, it collects its own results."""
        with suppress(JobBusy), donor.lock(0):
            parts = [(part, part.batch) for part in donor.open_parts() if part.batch]
            return sum(collect(donor, part, batch, self._task, self._client) for part, batch in parts) > 0
        return False

    def _follow_awaited(self) -> bool:
        if not self._awaited:
            return False
        moved = False
        for folder, after in list(self._awaited.items()):
            going = False
            if folder.exists():
                with closing(Job(folder)) as donor:
                    moved |= self._collect_for(donor)
                    going = any(part.batch for part in donor.open_parts())
                    self._awaited[folder] = reuse.take_answers(self._job, donor, self._task, after)
            if not going:
                del self._awaited[folder]
        if not self._awaited or self._job["cancelled"] or not reuse.is_awaiting(self._job):
            self._awaited.clear()
            reuse.stop_awaiting(self._job)  # What failed or was cancelled there is now sent from here.
            return True
        return moved

    def _change_priority(self) -> bool:
        """Give the priority also to the rows that an earlier run left on the server."""
        for part in self._job.open_parts():
            try:
                if part.batch:
                    self._client.set_priority(part.batch, self._schedule["priority"])
            except ApiError as error:
                if error.status != _CONFLICT:  # The batch has just ended.
                    raise
        self._job.update(priority=self._schedule["priority"])
        return True

    def _catch_up(self) -> bool:
        while self._collect(every_part=True):
            pass
        return True

    def _step(self) -> bool:
        """Submit one part and collect results. Return False once there is nothing left to wait for.

        Every part is submitted without waiting for results, so the server can go on if this program stops.
        """
        if self._submit_next(self._only_rows) | self._follow_awaited() | self._collect():
            return True
        if waiting := bool(self._awaited) or self._job.has_open(self._only_rows):
            time.sleep(_POLL_S)
        return waiting

    def _submit_next(self, only_rows: list[int] | None) -> bool:
        parts = self._job.open_parts()
        part = next((each for each in parts if each.batch is None), None)
        if part is None and not self._job["cancelled"]:
            schedule = self._schedule | {"priority": self._job["priority"]}
            part = self._job.new_part(self._task.shared, self._batch_rows, only_rows, schedule)
        if part is None:
            return False
        try:
            submit(self._job, part, self._client)
        except ApiError as error:
            if error.temporary or error.status in (401, 500):  # An earlier try may have been stored.
                raise
            if error.status == _OVER_QUOTA and any(each.batch for each in parts):
                return False  # The key may be under its quota again once the submitted parts have run.
            self._job.close_part(part, None)
            smaller = " Fewer rows in a batch (--batch-rows) may fit." * (
                error.status in (413, _OVER_QUOTA) and "budget" not in str(error)
            )
            raise ApiError(f"The server refused the rows: {error}{smaller}", error.status, error.code) from None
        return True

    def _collect(self, every_part: bool = False) -> bool:
        """Fetch a page of results for the open parts. Return whether more may be ready now.

        Parts mostly run in order, so those after the first idle one are only looked at now and then.
        """
        moved, due = False, time.monotonic() >= self._status_at
        for part in self._job.open_parts():
            if part.batch:
                moved |= (more := collect(self._job, part, part.batch, self._task, self._client))
                if not (more or due or every_part):
                    break
        if due:
            self._read_status()
            self._status_at = time.monotonic() + _STATUS_EVERY_S
        self._report()
        return moved

    def _read_status(self) -> None:
        """The oldest part's. The parts share one key and one schedule, so what holds one of them holds the others."""
        self._hold = self._warning = None
        parts = self._job.open_parts()
        for folder in filter(Path.exists, self._awaited):
            with closing(Job(folder)) as donor:
                parts += donor.open_parts()
        for part in parts:
            if part.batch:
                with suppress(ApiError):  # The next page of its results says what has become of it.
                    batch = self._client.batch(part.batch)
                    self._hold, self._warning = batch.hold, batch.warning
                    return

    def _recount(self) -> None:
        self._counted, self._counts = 0, [0, 0, 0]

    def _report(self, unreachable: bool = False) -> None:
        """Only new results are counted, so that a report costs the same however many came before."""
        self._counted, *new = self._job.count_since(self._counted, self._only_rows)
        self._counts = [before + more for before, more in zip(self._counts, new, strict=True)]
        ended, failed, reused = self._counts
        total = self._job["rows"] if self._only_rows is None else len(self._only_rows)
        awaited = next((folder.name for folder in self._awaited), None)
        self._on_progress(JobProgress(total, ended, failed, reused, self._hold, self._warning, unreachable, awaited))

    def _retry_outages(self, step: Callable[[], bool]) -> bool:
        """Retry `step` while the server is unreachable, as after a laptop's sleep or during a restart."""
        while True:
            try:
                return step()
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and not error.temporary:
                    raise
                self._report(unreachable=True)
                time.sleep(2 * _POLL_S)

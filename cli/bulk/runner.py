"""Sends a job's rows to a server, and takes their results back."""

import json
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slackwater.cli.bulk.job import Job, JobPart, RowResult
from slackwater.cli.bulk.report import Status
from slackwater.cli.bulk.tasks import RowFailed, Task, whole_request
from slackwater.client import ApiError, BatchWarning, Client, Result, Unreachable
from slackwater.client.api import PAGE_RESULTS

_POLL_S = 0.5
_STATUS_EVERY_S = 2.0
_CONFLICT, _OVER_QUOTA = 409, 429


class JobRunner:
    def __init__(self, job: Job, task: Task, client: Client, batch_rows: int, schedule: dict[str, Any]) -> None:
        self._job, self._task, self._client, self._batch_rows = job, task, client, batch_rows
        self._schedule = schedule
        self._status, self._status_at = Status(), 0.0

    def run(self, only_rows: list[int] | None, retry_failed: bool, on_progress: Callable[[Status], None]) -> None:
        """Run `only_rows`, or all rows, until they have ended or been cancelled.

        `on_progress` is called often, with what the job is waiting for.
        """
        self._retry_outages(lambda: self._catch_up(on_progress), on_progress)
        self._job.update(cancelled=False, expired=False)  # Rows that ended in either way are submitted again.
        if self._schedule["priority"] is not None:
            self._retry_outages(self._change_priority, on_progress)
        if retry_failed:
            self._job.reset_failures()
        while self._retry_outages(lambda: self._step(only_rows, on_progress), on_progress):
            pass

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

    def _catch_up(self, on_progress: Callable[[Status], None]) -> bool:
        while self._collect(on_progress):
            pass
        return True

    def _step(self, only_rows: list[int] | None, on_progress: Callable[[Status], None]) -> bool:
        """Submit one part and collect results. Return False once there is nothing left to wait for.

        Every part is submitted without waiting for results, so the server can go on if this command stops.
        """
        if self._submit_next(only_rows) | self._collect(on_progress):
            return True
        if waiting := self._job.has_open(only_rows):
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
            smaller = " A smaller --batch-rows may fit." * (
                error.status in (413, _OVER_QUOTA) and "budget" not in str(error)
            )
            raise ApiError(f"The server refused the rows: {error}{smaller}", error.status, error.code) from None
        return True

    def _collect(self, on_progress: Callable[[Status], None]) -> bool:
        """Fetch one page of results for each open part. Return whether more may be ready now."""
        moved = False
        for part in self._job.open_parts():
            if part.batch:
                moved |= self._collect_part(part, part.batch)
                on_progress(self._status)
        if time.monotonic() >= self._status_at:
            self._status, self._status_at = self._read_status(), time.monotonic() + _STATUS_EVERY_S
        return moved

    def _read_status(self) -> Status:
        """The oldest part's. The parts share one key and one schedule, so what holds one of them holds the others."""
        for part in self._job.open_parts():
            if part.batch:
                with suppress(ApiError):  # The next page of its results says what has become of it.
                    batch = self._client.batch(part.batch)
                    return Status(batch.hold, batch.warning)
        return Status()

    def _collect_part(self, part: JobPart, batch_id: str) -> bool:
        """Record one page. Return whether more may be ready now."""
        try:
            page = self._client.page(batch_id, part.cursor)
            if page.results:
                self._job.record(
                    part,
                    page.cursor,
                    (self._outcome(each) for each in page.results if not (each.cancelled or each.expired)),
                )
            if page.done:
                self._job.close_part(part, batch := self._client.batch(batch_id))
                if batch.status == "cancelled":
                    self._job.update(cancelled=True, expired=batch.expired)
                return False
            if len(page.results) in (0, PAGE_RESULTS):
                return bool(page.results)
            # A page also ends at a limit of bytes, so a short one need not be the last of a batch that has ended.
            return self._client.batch(batch_id).ended_at is not None
        except ApiError as error:
            if error.status != 404 or error.code is None:
                raise
            self._job.close_part(part, None)  # deleted, or past retention
            self._job.update(cancelled=True)
            return False

    def _outcome(self, result: Result) -> RowResult:
        row = int(result.external_reference or "")
        if result.error:
            return RowResult(row, error=result.error.message.replace("set `truncate_inputs` to true", "add --truncate"))
        try:
            return RowResult(row, self._task.values(result.answer), cut=result.answer.finish_reason == "length")
        except RowFailed as failure:
            return RowResult(row, error=str(failure))

    def _retry_outages(self, step: Callable[[], bool], on_progress: Callable[[Status], None]) -> bool:
        """Retry `step` while the server is unreachable, as after a laptop's sleep or during a restart."""
        while True:
            try:
                return step()
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and not error.temporary:
                    raise
                on_progress(Status(unreachable=True))
                time.sleep(2 * _POLL_S)


def submit(job: Job, part: JobPart, client: Client) -> str:
    shared = json.loads(part.shared)
    requests = (whole_request(shared, own) | {"external_reference": str(row)} for row, own in job.requests(part))
    with warnings.catch_warnings(action="ignore", category=BatchWarning):  # The job's status repeats it.
        batch_id = client.submit(job["model"], requests, idempotency_key=part.key, **job.schedule_of(part))
    job.submitted(part, batch_id)
    return batch_id

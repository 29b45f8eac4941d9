"""Sends a job's rows to a server, and takes their results back."""

import json
import time
from collections.abc import Callable

from slackwater.cli.bulk.job import Job, JobPart, RowResult
from slackwater.cli.bulk.tasks import RowFailed, Task, whole_request
from slackwater.client import ApiError, Client, Result, Unreachable
from slackwater.client.api import PAGE_RESULTS

_POLL_S = 0.5
_OVER_QUOTA = 429


class JobRunner:
    def __init__(self, job: Job, task: Task, client: Client, batch_rows: int) -> None:
        self._job, self._task, self._client, self._batch_rows = job, task, client, batch_rows

    def run(self, only_rows: list[int] | None, retry_failed: bool, on_progress: Callable[[str], None]) -> None:
        """Run `only_rows`, or all rows, until they have ended or been cancelled.

        `on_progress` is called often, with what the job is waiting for or with an empty string.
        """
        self._retry_outages(lambda: self._catch_up(on_progress), on_progress)
        self._job.update(cancelled=False)  # Rows that were cancelled earlier are submitted again.
        if retry_failed:
            self._job.reset_failures()
        while self._retry_outages(lambda: self._step(only_rows, on_progress), on_progress):
            pass

    def _catch_up(self, on_progress: Callable[[str], None]) -> bool:
        while self._collect(on_progress):
            pass
        return True

    def _step(self, only_rows: list[int] | None, on_progress: Callable[[str], None]) -> bool:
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
            part = self._job.new_part(self._task.shared, self._batch_rows, only_rows)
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
            smaller = " A smaller --batch-rows may fit." * (error.status in (413, _OVER_QUOTA))
            raise ApiError(f"The server refused the rows: {error}{smaller}", error.status, error.code) from None
        return True

    def _collect(self, on_progress: Callable[[str], None]) -> bool:
        """Fetch one page of results for each open part. Return whether more may be ready now."""
        moved = False
        for part in self._job.open_parts():
            if part.batch:
                moved |= self._collect_part(part, part.batch)
                on_progress("")
        return moved

    def _collect_part(self, part: JobPart, batch_id: str) -> bool:
        """Record one page. Return whether more may be ready now."""
        try:
            page = self._client.page(batch_id, part.cursor)
            if page.results:
                self._job.record(
                    part, page.cursor, (self._outcome(each) for each in page.results if not each.cancelled)
                )
            if page.done:
                self._job.close_part(part, batch := self._client.batch(batch_id))
                if batch.status == "cancelled":
                    self._job.update(cancelled=True)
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

    def _retry_outages(self, step: Callable[[], bool], on_progress: Callable[[str], None]) -> bool:
        """Retry `step` while the server is unreachable, as after a laptop's sleep or during a restart."""
        while True:
            try:
                return step()
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and not error.temporary:
                    raise
                on_progress("waiting for the server")
                time.sleep(2 * _POLL_S)


def submit(job: Job, part: JobPart, client: Client) -> str:
    shared = json.loads(part.shared)
    requests = (whole_request(shared, own) | {"external_reference": str(row)} for row, own in job.requests(part))
    job.submitted(part, batch_id := client.submit(job["model"], requests, idempotency_key=part.key))
    return batch_id

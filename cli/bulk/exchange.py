"""Sends a job's rows to a server, and takes their results back."""

import json
import time
from collections.abc import Callable

from slackwater.cli.bulk.job import Job, Outcome, Part
from slackwater.cli.bulk.tasks import RowFailed, Task, whole_request
from slackwater.client import ApiError, Client, Result, Unreachable
from slackwater.client.api import PAGE_RESULTS

_POLL_S = 0.5
_OVER_QUOTA = 429


class Exchange:
    def __init__(self, job: Job, task: Task, client: Client, batch_rows: int) -> None:
        self._job, self._task, self._client, self._batch_rows = job, task, client, batch_rows

    def run(self, among: list[int] | None, retry_failed: bool, tell: Callable[[str], None]) -> None:
        """Until those rows, or all, have ended, or are cancelled. `tell` gets what it is waiting for, often."""
        self._patiently(lambda: self._catch_up(tell), tell)
        self._job.note(cancelled=False)  # What was cancelled before is asked for again now.
        if retry_failed:
            self._job.forget_failures()
        while self._patiently(lambda: self._turn(among, tell), tell):
            pass

    def _catch_up(self, tell: Callable[[str], None]) -> bool:
        while self._collect(tell):
            pass
        return True

    def _turn(self, among: list[int] | None, tell: Callable[[str], None]) -> bool:
        """False once there is nothing more to wait for. All is submitted early, so the server can work on alone."""
        if self._submit_next(among) | self._collect(tell):
            return True
        if waiting := self._job.has_open(among):
            time.sleep(_POLL_S)
        return waiting

    def _submit_next(self, among: list[int] | None) -> bool:
        parts = self._job.open_parts()
        part = next((each for each in parts if each.batch is None), None)
        if part is None and not self._job["cancelled"]:
            part = self._job.new_part(self._task.shared, self._batch_rows, among)
        if part is None:
            return False
        try:
            submit(self._job, part, self._client)
        except ApiError as error:
            if error.temporary or error.status in (401, 500):  # An earlier try may have been stored.
                raise
            if error.status == _OVER_QUOTA and any(each.batch for each in parts):
                return False  # The key may have more once those have run.
            self._job.close_part(part, None)
            smaller = " A smaller --batch-rows may fit." * (error.status in (413, _OVER_QUOTA))
            raise ApiError(f"The server refused the rows: {error}{smaller}", error.status, error.code) from None
        return True

    def _collect(self, tell: Callable[[str], None]) -> bool:
        """A page of each part. Returns whether there may be more at once."""
        moved = False
        for part in self._job.open_parts():
            if part.batch:
                moved |= self._collect_part(part, part.batch) == PAGE_RESULTS
                tell("")
        return moved

    def _collect_part(self, part: Part, batch_id: str) -> int:
        try:
            page = self._client.page(batch_id, part.cursor)
            if page.results:
                self._job.record(
                    part, page.cursor, (self._outcome(each) for each in page.results if not each.cancelled)
                )
            if page.done:
                self._job.close_part(part, batch := self._client.batch(batch_id))
                if batch.status == "cancelled":
                    self._job.note(cancelled=True)
        except ApiError as error:
            if error.status != 404 or error.code is None:
                raise
            self._job.close_part(part, None)  # deleted, or past retention
            self._job.note(cancelled=True)
            return 0
        return len(page.results)

    def _outcome(self, result: Result) -> Outcome:
        row = int(result.external_reference or "")
        if result.error:
            return Outcome(row, error=result.error.message.replace("set `truncate_inputs` to true", "add --truncate"))
        try:
            return Outcome(row, self._task.values(result.answer), cut=result.answer.finish_reason == "length")
        except RowFailed as failure:
            return Outcome(row, error=str(failure))

    def _patiently(self, step: Callable[[], bool], tell: Callable[[str], None]) -> bool:
        """A laptop that has slept, or a server that restarts, is only a pause."""
        while True:
            try:
                return step()
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and not error.temporary:
                    raise
                tell("waiting for the server")
                time.sleep(2 * _POLL_S)


def submit(job: Job, part: Part, client: Client) -> str:
    shared = json.loads(part.shared)
    requests = (whole_request(shared, own) | {"external_reference": str(row)} for row, own in job.requests(part))
    job.submitted(part, batch_id := client.submit(job["model"], requests, idempotency_key=part.key))
    return batch_id

"""Sends a job's parts to a server, and takes their results back."""

import json
import warnings

from slackwater.client.api import PAGE_RESULTS, BatchWarning, Client
from slackwater.client.jobs.job import Job, JobPart, Lengths, RowResult
from slackwater.client.jobs.tasks import RowFailed, Task, whole_request
from slackwater.client.transport import ApiError
from slackwater.client.types import Result

_PAST_CONTEXT = 5021


def submit(job: Job, part: JobPart, client: Client) -> str:
    shared = json.loads(part.shared)
    requests = (whole_request(shared, own) | {"external_reference": str(row)} for row, own in job.requests(part))
    with warnings.catch_warnings(action="ignore", category=BatchWarning):  # The job's status repeats it.
        batch_id = client.submit(job["model"], requests, idempotency_key=part.key, **job.schedule_of(part))
    job.submitted(part, batch_id)
    return batch_id


def collect(job: Job, part: JobPart, batch_id: str, task: Task, client: Client) -> bool:
    """Record one page of results. Return whether more may be ready now."""
    try:
        page = client.page(batch_id, part.cursor)
        if page.results:
            max_tokens = json.loads(part.shared).get("max_tokens")
            ran = (each for each in page.results if not (each.cancelled or each.expired))
            job.record(part, page.cursor, [(_outcome(each, task), _lengths(each, max_tokens)) for each in ran])
        if page.done:
            job.close_part(part, batch := client.batch(batch_id))
            if batch.status == "cancelled":
                job.update(cancelled=True, expired=batch.expired)
            return True
        if len(page.results) in (0, PAGE_RESULTS):
            return bool(page.results)
        # A page also ends at a limit of bytes, so a short one need not be the last of a batch that has ended.
        return client.batch(batch_id).ended_at is not None
    except ApiError as error:
        if error.status != 404 or error.code is None:
            raise
        job.close_part(part, None)  # deleted, or past retention
        job.update(cancelled=True)
        return True


def _outcome(result: Result, task: Task) -> RowResult:
    row, cut = int(result.external_reference or ""), result.answer.finish_reason == "length"
    if result.error:
        return RowResult(row, error=result.error.message.replace(", or set `truncate_inputs` to true", ""))
    try:
        return RowResult(row, task.values(result.answer), cut=cut)
    except RowFailed as failure:
        return RowResult(row, error=str(failure), cut=cut)


def _lengths(result: Result, max_tokens: int | None) -> Lengths:
    usage = result.answer.usage
    # An answer that was cut before its limit has filled the context. That is the prompt's fault if it is the longer.
    squeezed = result.answer.finish_reason == "length" and usage.completion_tokens < min(
        max_tokens or 0, usage.prompt_tokens
    )
    return Lengths(usage.completion_tokens, squeezed or bool(result.error and result.error.code == _PAST_CONTEXT))

"""Cancels and deletes a job, on the server that has its work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slackwater.client.api import Client
from slackwater.client.jobs.job import OWN_SERVER, Job
from slackwater.client.jobs.parts import submit
from slackwater.client.transport import ApiError
from slackwater.client.types import Batch
from slackwater.core.errors import SlackwaterError


def cancel(job: Job, connect: Callable[[], Client]) -> list[Batch]:
    if job["server"] == OWN_SERVER:  # A job's own server runs only while `slackwater run` does.
        with job.lock():
            return []
    job.update(cancelled=True)
    return cancel_parts(job, connect)


def cancel_parts(job: Job, connect: Callable[[], Client]) -> list[Batch]:
    cancelled = []
    for part in job.open_parts():
        client = connect() if job["server"] == OWN_SERVER else _check_server(job, connect())
        with _ignore_not_found():
            # If the submit got no response, repeating it is the only way to learn the batch's id.
            cancelled.append(client.cancel(part.batch or submit(job, part, client)))
    return cancelled


def delete(job: Job, connect: Callable[[], Client]) -> None:
    cancel(job, connect)
    with job.lock():
        for batch_id in job.batch_ids() if job["server"] != OWN_SERVER else ():
            client = _check_server(job, connect())
            with _ignore_not_found():
                client.delete(batch_id)
    job.remove()


def _check_server(job: Job, client: Client) -> Client:
    if client.url != job["server"]:
        raise SlackwaterError(f"{job.id} is on the server at {job['server']}; set SLACKWATER_URL to that.")
    return client


@contextmanager
def _ignore_not_found() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise

"""Cancels and deletes a job, on the server that has its work."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slackwater.cli.bulk.exchange import submit
from slackwater.cli.bulk.job import OWN, Job
from slackwater.client import ApiError, Batch, Client
from slackwater.core.errors import SlackwaterError


def cancel(job: Job, connect: Callable[[], Client]) -> list[Batch]:
    if job["server"] == OWN:  # That runs only while `slackwater run` does.
        with job.sole_use():
            return []
    job.note(cancelled=True)
    cancelled = []
    for part in job.open_parts():
        client = _its_server(job, connect())
        with _unless_gone():
            # If its submit got no answer, only repeating that tells its id.
            cancelled.append(client.cancel(part.batch or submit(job, part, client)))
    return cancelled


def delete(job: Job, connect: Callable[[], Client]) -> None:
    cancel(job, connect)
    with job.sole_use():
        for batch_id in job.batch_ids() if job["server"] != OWN else ():
            client = _its_server(job, connect())
            with _unless_gone():
                client.delete(batch_id)
        job.close()
        shutil.rmtree(job.folder)


def _its_server(job: Job, client: Client) -> Client:
    if client.url != job["server"]:
        raise SlackwaterError(f"{job.id} is on the server at {job['server']}; set SLACKWATER_URL to that.")
    return client


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise

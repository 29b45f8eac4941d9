"""Validates JSON against users' schemas, in sandboxes, without ever blocking the worker's loop."""

import asyncio
import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.frontend.sandbox import Sandbox
from slackwater.engine.frontend.schema_check import CHECK_CPU_S, OVER_LIMIT, schema_sandboxes

_MOST_AT_ONCE = 32
_REVIEW_S = 0.1  # how often a busy sandbox's CPU time is read
_BUSY_SHARE = 0.25
"""Of a core. An account's sandbox that takes more is paused, which leaves the cores to the model."""


class _Job(NamedTuple):
    schema: bytes
    answer: str
    violation: asyncio.Future[str | None]
    """None if no sandbox could be started."""


class SchemaValidator:
    """An account has one sandbox while it has answers waiting, so a slow schema delays only that account."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[_Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def violation(self, account: str, schema: bytes, answer: str) -> str:
        """The first rule of the schema, given as JSON, that the answer breaks. Empty if it breaks none."""
        if account not in self._waiting:
            self._waiting[account] = deque()
            self._tasks.add(task := asyncio.create_task(self._work_for(account)))
            task.add_done_callback(self._tasks.discard)
        self._waiting[account].append(job := _Job(schema, answer, asyncio.get_running_loop().create_future()))
        if (violation := await job.violation) is None:
            raise RequestError(Kind.UNAVAILABLE, "The process that validates answers did not start; try again.")
        return violation

    async def _work_for(self, account: str) -> None:
        jobs = self._waiting[account]
        try:
            while jobs:
                with schema_sandboxes().borrow() as sandbox:
                    await _run_jobs(sandbox, jobs)
        finally:
            for job in self._waiting.pop(account):
                _finish(job, None)


async def _run_jobs(sandbox: Sandbox, jobs: deque[_Job]) -> None:
    """Until there are none left, or the sandbox dies. Then the job that it was in fails."""
    sent, reviewed_at, cpu_s = 0, time.monotonic(), sandbox.usage().cpu_s
    while jobs and sandbox.alive:
        for job in islice(jobs, sent, _MOST_AT_ONCE):
            sandbox.send(CHECK_CPU_S, "violation", job.schema, job.answer)
            sent += 1
        sandbox.flush()
        await _until_ready(sandbox)
        for reply in sandbox.receive():
            _finish(jobs.popleft(), reply)
            sent -= 1
        if (elapsed_s := time.monotonic() - reviewed_at) >= _REVIEW_S:
            before_s, cpu_s = cpu_s, sandbox.usage().cpu_s
            if (rest_s := (cpu_s - before_s) / _BUSY_SHARE - elapsed_s) > 0:
                sandbox.pause()
                await asyncio.sleep(rest_s)
                sandbox.resume()
            reviewed_at = time.monotonic()
    if not sandbox.alive and (computed := sandbox.replies_in_transit()) < sent:
        _finish(jobs[computed], OVER_LIMIT if sandbox.started else None)
        del jobs[computed]


async def _until_ready(sandbox: Sandbox) -> None:
    """Until it has a reply or takes more input, or for the time between two reviews."""
    loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), sandbox.fileno()
    timer = loop.call_later(_REVIEW_S, ready.set)
    loop.add_reader(fd, ready.set)
    if sandbox.has_unsent:
        loop.add_writer(fd, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        loop.remove_reader(fd)
        loop.remove_writer(fd)


def _finish(job: _Job, violation: str | None) -> None:
    if not job.violation.done():  # Its request may have been cancelled.
        job.violation.set_result(violation)

"""Calls a probe from a thread of its own: NVML and psutil block, and the worker's event loop carries live streams."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from slackwater.workers.gate.policy import Probe, Reading

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 2.0


class AsyncProbe:
    """A call that outlasts `TIMEOUT_S` gives no figure, and so does every later call until that one returns."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._overdue: Future[Any] | None = None
        # Not an executor, whose threads are joined at exit: a call into a hung driver would keep the worker alive.
        threading.Thread(target=self._run, name="probe", daemon=True).start()

    async def sample(self) -> Reading | None:
        return await self._call(self._probe.sample)

    async def memory(self) -> tuple[int, int] | None:
        return await self._call(self._probe.memory)

    def close(self) -> None:
        self._calls.put(None)

    async def _call(self, function: Callable[[], T]) -> T | None:
        if self._overdue and not self._overdue.done():
            return None
        future: Future[T] = Future()
        self._calls.put((function, future))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), TIMEOUT_S)
        except TimeoutError:
            if future.running():
                log.warning("Reading the device's load has taken over %g s, so it counts as unknown.", TIMEOUT_S)
                self._overdue = future
            return None

    def _run(self) -> None:
        while call := self._calls.get():
            function, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

"""Retries a queued request on an attached server, until it succeeds or its failures prove to be its own.

A failure is the request's own if the server went on answering others. Where all that were running failed together,
nothing tells the cause from its bystanders, so after the second time each of them runs alone.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar

from slackwater.core.errors import Kind, RequestError
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.tracking import TrackedRequest
from slackwater.workers.backends.attached.upstream import (
    KVCacheFull,
    NoConnection,
    ReadTimeout,
    ServerError,
    ServerUnavailable,
)

T = TypeVar("T")

_MAX_FAULTS = 3
_ALONE_AFTER_SHARED = 2
_DOUBTFUL = 0.25
"""What a failure counts for if a live request may have caused it, or if its status is one that a proxy gives."""
_BUSY_STATUSES = (429, 503)
_MAX_REFUSALS, _MAX_REFUSED_WAIT_S = 16, 60.0
"""The waits between refusals double from 1 s up to that limit, so a request is given up after about ten minutes."""
_BUSY_FOR_S = 300.0
"""For this long after the server has taken a request that it had refused, its refusals mean only that it is busy."""
_MAX_TIMEOUT_FACTOR = 4
_BUFFERED_S = 0.25
"""Tokens that arrive this soon after a failure may have been sent before it."""
_SURVIVOR_WAIT_S, _SURVIVOR_POLL_S = 1.0, 0.01
_RECOVERY_POLL_S = 0.1
_MAX_IDLE_CHECK_S = 300.0


class _WentDown(ServerUnavailable):
    """The server was found to be down while the request ran."""


class _Cause(Enum):
    OWN = auto()
    """Other requests went on."""
    ONLY_ONE = auto()
    """No other queued request was running, and the server answers."""
    CRASH = auto()
    """The server went down while the request was isolated."""
    UNKNOWN = auto()


class Retries:
    def __init__(self, admission: AdmissionController, trial: Callable[[], Awaitable[bool]], hang_s: float) -> None:
        """`trial` sends the server a minimal request, the probe, and says whether it was answered."""
        self._admission, self._trial, self._hang_s = admission, trial, hang_s
        self._probing = asyncio.Lock()
        self._probe_sent_at, self._probe_passed = -math.inf, True
        self._busy_until = -math.inf
        self._silence_probe: asyncio.Task[bool] | None = None

    async def run(self, tracked: TrackedRequest, call: Callable[[float], Coroutine[Any, Any, T]]) -> T:
        """Await `call(timeout_s)` each time that the request is admitted. Raises `RequestError` if it is given up."""
        admission, changed = self._admission, asyncio.Event()
        tracked.notify = changed.set
        timeout_s, longest_s, shared_failures, was_refused = self._hang_s, 0.0, 0, False
        while True:
            try:
                result = await self._while_running(tracked, changed, call, timeout_s)
            except (ServerUnavailable, ServerError) as caught:
                error = caught
            else:
                admission.on_succeeded(tracked)
                if was_refused:
                    self._busy_until = time.monotonic() + _BUSY_FOR_S
                return result
            if isinstance(error, ServerUnavailable) and error.status in _BUSY_STATUSES:
                was_refused = True
                await self._wait_after_refusal(tracked, error)
                continue
            if _must_wait(error, tracked):
                admission.on_refused(tracked, kv_cache_full=isinstance(error, KVCacheFull))
                continue
            longest_s = max(longest_s, time.monotonic() - tracked.started_at)
            if isinstance(error, ReadTimeout):  # Its prefill may really be slow.
                timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_FACTOR * self._hang_s)
            cause = await self._find_cause(tracked, error)
            if cause is _Cause.UNKNOWN:
                shared_failures += 1
                tracked.alone = shared_failures >= _ALONE_AFTER_SHARED
            else:
                from_proxy = cause is not _Cause.CRASH and isinstance(error, ServerUnavailable) and error.status
                tracked.faults += _DOUBTFUL if from_proxy or (tracked.beside_live and cause is not _Cause.OWN) else 1
            if tracked.faults >= _MAX_FAULTS:
                if cause is not _Cause.CRASH or await self._stays_up(min(2 * longest_s, _MAX_IDLE_CHECK_S)):
                    if tracked.alone and not isinstance(error, ReadTimeout):
                        admission.end_isolation()
                    raise _given_up(cause, error)
                tracked.faults = 0
            admission.retry(tracked)

    def probe_if_silent(self) -> None:
        """Find out, before a silent request times out, whether the server would answer another."""
        wanted = any(each.queued and self._lacks_evidence(each) for each in self._admission.running)
        if wanted and (self._silence_probe is None or self._silence_probe.done()):
            self._silence_probe = asyncio.create_task(self._probe())

    def close(self) -> None:
        if self._silence_probe:
            self._silence_probe.cancel()

    async def _wait_after_refusal(self, tracked: TrackedRequest, error: Exception) -> None:
        """A busy server refuses the probe too, or in time takes a request that it had refused."""
        admission = self._admission
        if time.monotonic() < self._busy_until:  # No probe is sent, since it would use up a rate limit.
            tracked.refusals = 0
            return admission.on_refused(tracked)
        admission.on_busy(tracked)
        if await self._probe():
            admission.on_singled_out(tracked)
            if tracked.refusals >= _MAX_REFUSALS:
                raise _given_up(_Cause.OWN, error)
            await asyncio.sleep(min(2 ** (tracked.refusals - 1), _MAX_REFUSED_WAIT_S))
        else:
            tracked.refusals = 0
        admission.retry(tracked)

    def _silent_since(self, request: TrackedRequest) -> float:
        return max(request.silent_since, self._admission.held_at)

    def _lacks_evidence(self, request: TrackedRequest) -> bool:
        return time.monotonic() > self._silent_since(request) + self._hang_s / 2 and not self._was_overtaken(request)

    def _was_overtaken(self, request: TrackedRequest) -> bool:
        """The server has answered a request that was sent well into this one's silence, so it was not only waiting."""
        return self._admission.last_answered_sent_at > request.silent_since + self._hang_s / 2

    async def _find_cause(self, tracked: TrackedRequest, error: Exception) -> _Cause:
        """Takes the request off the server, and returns only once the server answers a probe."""
        failed_at, overtaken = time.monotonic(), self._was_overtaken(tracked)
        self._admission.on_failed(tracked)
        streaming = {each: each.started_at for each in self._admission.running if each.token_at is not None}
        if isinstance(error, _WentDown) or not await self._probe():
            while not (self._admission.reachable and await self._probe()):
                await asyncio.sleep(_RECOVERY_POLL_S)
            return _Cause.CRASH if tracked.alone else _Cause.UNKNOWN
        # A probe alone does not show that the server stayed up: Ollama restarts its runner for the next request.
        self._admission.mark_failing(tracked.account)
        if isinstance(error, ReadTimeout):
            others_went_on = overtaken
        else:
            others_went_on = await self._any_survives(streaming, min(time.monotonic(), failed_at + _BUFFERED_S))
        if others_went_on:
            return _Cause.OWN
        return _Cause.UNKNOWN if tracked.beside_queued else _Cause.ONLY_ONE

    async def _any_survives(self, streams: dict[TrackedRequest, float], after: float) -> bool:
        """Whether one of the streams, each given with the time that it was sent, gets a token later than `after`."""
        while True:
            streams = {each: sent_at for each, sent_at in streams.items() if each.started_at == sent_at}
            if any(each.silent_since > after for each in streams):
                return True
            if not any(each.running for each in streams) or time.monotonic() > after + _SURVIVOR_WAIT_S:
                return False
            await asyncio.sleep(_SURVIVOR_POLL_S)

    async def _stays_up(self, seconds: float) -> bool:
        """A server that goes down even with no queued request on it is not being killed by one."""
        outages = self._admission.outages
        await asyncio.sleep(seconds)
        return await self._probe() and self._admission.outages == outages

    async def _probe(self) -> bool:
        """Whether the server answers a probe that is sent from now on. Those who ask meanwhile share the next one."""
        asked_at = time.monotonic()
        async with self._probing:
            if self._probe_sent_at < asked_at:
                if not self._probe_passed:
                    await asyncio.sleep(self._admission.back_off_s)
                sent_at = time.monotonic()
                with self._admission.probing():
                    self._probe_passed = await self._trial()
                self._probe_sent_at = sent_at
                self._admission.on_probe(sent_at, passed=self._probe_passed)
            return self._probe_passed

    async def _while_running(
        self,
        tracked: TrackedRequest,
        changed: asyncio.Event,
        call: Callable[[float], Coroutine[Any, Any, T]],
        timeout_s: float,
    ) -> T:
        """Starts `call` whenever the request is admitted, and cancels it whenever the request is preempted.

        A plug-in may rightly keep a request silent for any time. Its timeout is therefore kept here, and counts only
        the time since the plug-in last held the queue back.
        """
        admission = self._admission
        task: asyncio.Task[T] | None = None
        try:
            while not (task and task.done()):
                changed.clear()
                if tracked.running and task is None:
                    task = asyncio.create_task(call(math.inf if admission.plugin else timeout_s))
                    task.add_done_callback(lambda _: changed.set())
                elif task and not tracked.running:
                    if not admission.reachable:
                        raise _WentDown("it stopped answering")
                    task.cancel()
                    task = None
                left_s = (
                    self._silent_since(tracked) + timeout_s - time.monotonic() if task and admission.plugin else None
                )
                if left_s is not None and left_s <= 0:
                    raise ReadTimeout(timeout_s)
                with suppress(TimeoutError):
                    async with asyncio.timeout(left_s):
                        await changed.wait()
            return task.result()
        finally:
            if task:
                task.cancel()


def _must_wait(error: Exception, tracked: TrackedRequest) -> bool:
    """The server had no room for the request beside the others, or never saw it."""
    if isinstance(error, KVCacheFull):
        return tracked.beside_queued or tracked.beside_live
    return isinstance(error, NoConnection)


def _given_up(cause: _Cause, error: Exception) -> RequestError:
    if cause is _Cause.CRASH:
        message = "The model's server went down each time it ran this request, even alone, so it was given up."
    else:
        message = f"The model's server answers other requests, but keeps failing on this one ({error})."
    return RequestError(Kind.INTERNAL, message)

"""A call that a worker has accepted: its events, and what it used even if nobody reads it to its end."""

import asyncio
from contextlib import closing, suppress

from slackwater.core.errors import Failure, Kind
from slackwater.core.results import Delta, Usage
from slackwater.protocol import internal
from slackwater.protocol.common.http_client import HttpClient, HttpError, Response
from slackwater.protocol.common.token_estimate import estimate_prompt_tokens
from slackwater.protocol.internal import FrameReader, LiveRequest

_ABORT_S = 3.0
"""A worker that has not taken an abort by then has its call's connection closed, which also stops the call."""
_USAGE_S = 60.0
"""An engine reports an aborted request's usage after the step that it is in, which on a CPU can take seconds."""


class WorkerCall:
    def __init__(self, client: HttpClient, worker_url: str, request: LiveRequest, response: Response) -> None:
        self._client, self._worker_url, self._request, self._response = client, worker_url, request, response
        self._frames = FrameReader()
        self._deltas = 0
        self._reported: Usage | None = None
        self._ended = False
        self._aborting: asyncio.Task[None] | None = None
        self.server_failed = False
        """It ended without an answer, and neither its request nor its client was the cause."""
        self.closed = asyncio.Event()
        """Once it is set, `usage` is final."""

    @property
    def usage(self) -> Usage:
        """What the worker reported. One that died or is of release 73b6fa9 did not, so its deltas give an estimate."""
        if self._reported is not None:
            return self._reported
        return Usage(estimate_prompt_tokens([self._request]), 0, self._deltas) if self._deltas else Usage()

    async def read(self) -> list[Delta | Failure]:
        """The next events, or none if the response ended too early. Raises `HttpError`."""
        events: list[Delta | Failure] = []
        try:
            while not events and (data := await self._response.read_some()):
                events = self._frames.feed(data)
        except HttpError:
            self._ended = self.server_failed = True
            raise
        self._deltas += len(events)
        if not events:
            self._ended = self.server_failed = True
        elif isinstance(last := events[-1], Failure):
            self._ended, self._reported, self._deltas = True, self._frames.partial_usage, self._deltas - 1
            self.server_failed = last.kind not in (Kind.INVALID_REQUEST, Kind.CANCELLED)
        elif last.usage:
            self._ended, self._reported = True, last.usage
        return events

    def close(self) -> None:
        """A call that has not ended is aborted in the background."""
        if not self._ended and (call_id := self._response.headers.get(internal.CALL_ID_HEADER.encode())):
            self._aborting = asyncio.create_task(self._abort(call_id))
        else:
            self._release()

    async def _abort(self, call_id: bytes) -> None:
        try:
            with suppress(HttpError, TimeoutError):
                async with asyncio.timeout(_USAGE_S):
                    url = self._worker_url + internal.ABORT_PATH
                    with closing(await self._client.request(url, call_id, _ABORT_S)) as response:
                        taken = response.status == 200
                    while taken and not self._ended:
                        await self.read()
        finally:
            self._release()

    def _release(self) -> None:
        self._response.close()
        self.closed.set()

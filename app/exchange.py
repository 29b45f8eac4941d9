"""What every route does with HTTP: learn who is calling, read a body within the limits, and answer."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slackwater.app.dispatch import Deltas
from slackwater.app.gateway import Gateway
from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Tier
from slackwater.core.results import Delta, answer_of
from slackwater.protocol.answers import Stamp
from slackwater.protocol.generation import AFFINITY_HEADER, Manner
from slackwater.protocol.reading import MB, read_object, refusal
from slackwater.protocol.streams import KEEP_ALIVE, EventWriter
from slackwater.protocol.workers_ai import query_flag
from slackwater.store.types import Idempotency, Key, Model

T = TypeVar("T")

# Parsing this much takes about as long as handing it to a thread.
_INLINE_BYTES = 8 << 10
KEEP_ALIVE_S = 10.0
_MAX_IDEMPOTENCY_KEY = 255
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True, slots=True)
class Caller:
    """One authenticated request."""

    gateway: Gateway
    key: Key
    request_id: str
    session: str | None = field(default=None, repr=False)
    """The dashboard's cookie, if that is what it showed in place of a key."""

    @staticmethod
    def of(request: Request) -> "Caller":
        caller: Caller = request.scope["state"]["caller"]
        return caller

    async def model(self, name: str) -> Model:
        return await self.gateway.directory.model(name, self.key)

    def stamp(self, model: str, tier: Tier | None = None) -> Stamp:
        shown = msgspec.UNSET if tier is None else "flex" if tier is Tier.FLEX else "default"
        return Stamp(self.request_id, int(time.time()), model, shown)


class Upload:
    """A request's body, in the chunks in which it came: joining 64 MB would stall the event loop."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.chunks: list[bytes] = []
        self.size = 0
        self.began = time.monotonic()

    @classmethod
    async def read(cls, request: Request, limit_mb: int) -> "Upload":
        upload = cls(Caller.of(request).gateway)
        if int(request.headers.get("content-length", 0)) > limit_mb * MB:
            raise _too_large(limit_mb)
        async for chunk in request.stream():
            upload.chunks.append(chunk)
            upload.size += len(chunk)
            if upload.size > limit_mb * MB:
                raise _too_large(limit_mb)
        return upload

    async def parse(self, parser: Callable[[Callable[[], None]], T]) -> T:
        """Run `parser(pause)`: at once if the body is small, and otherwise in a thread that `pause` paces."""
        if self.size <= _INLINE_BYTES:
            return parser(lambda: None)
        return await self.in_thread(lambda: parser(self._gateway.pacer.start(self.began)), self._gateway.parse_threads)

    async def in_thread(self, work: Callable[[], T], if_small: CapacityLimiter | None = None) -> T:
        return await to_thread.run_sync(work, limiter=self._gateway.bulk_threads if self.size > MB else if_small)


def _too_large(limit_mb: int) -> RequestError:
    return RequestError(Kind.TOO_LARGE, f"The body is past the limit of {limit_mb} MB; send it as smaller requests.")


async def read_json(request: Request, parser: Callable[[dict[str, Any]], T], *, optional: bool = False) -> T:
    """The body of any route but `ai/run`. An `optional` one that is left out is an empty object."""
    settings = Caller.of(request).gateway.settings
    upload = await Upload.read(request, min(settings.max_request_mb, settings.max_body_mb))
    return await upload.parse(
        lambda _: parser(read_object(upload.chunks, settings) if upload.size or not optional else {})
    )


def idempotency_of(request: Request, parts: Iterable[bytes]) -> Idempotency | None:
    """`parts` are what makes the request what it is. They are read only if it has a key."""
    if (key := request.headers.get("idempotency-key")) is None:
        return None
    if not 1 <= len(key) <= _MAX_IDEMPOTENCY_KEY:
        raise refusal(("Idempotency-Key",), f"must have 1 to {_MAX_IDEMPOTENCY_KEY} characters; send a UUID")
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return Idempotency(key, digest.digest())


def manner_of(request: Request, in_body: Manner) -> Manner:
    """What the body asks for, with what the URL, the headers and the key add."""
    return Manner(
        tier=Caller.of(request).key.tier or in_body.tier,
        stream=in_body.stream,
        reject_if_busy=in_body.reject_if_busy or query_flag(request.query_params, "rejectIfBusy"),
        affinity=request.headers.get(AFFINITY_HEADER) or in_body.affinity,
    )


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Answer(Response):
    """A model's answer, made while the client is there to read it. It may raise until its first token."""

    def __init__(self, write: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    @classmethod
    def whole(cls, answer: Deltas, render: Callable[[Any], object]) -> "Answer":
        async def write(scope: Scope, receive: Receive, send: Send) -> None:
            async with aclosing(answer):
                whole = answer_of([delta async for deltas in answer for delta in deltas])
            await json_response(render(whole))(scope, receive, send)

        return cls(write)

    @classmethod
    def streamed(cls, answer: Deltas, writer: EventWriter, tier: Tier = Tier.SYNC) -> "Answer":
        """A flex stream may wait for hours, so it sends keep-alives, and the first of them is the status line too."""

        async def write(_scope: Scope, _receive: Receive, send: Send) -> None:
            begun = False

            async def put(events: bytes, more: bool = True) -> None:
                nonlocal begun
                if not begun:
                    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
                    begun = True
                await send({"type": "http.response.body", "body": events, "more_body": more})

            async with aclosing(answer):
                try:
                    while True:
                        deltas = await (_patiently(answer, put) if tier is Tier.FLEX else anext(answer))
                        events = b"".join(map(writer.write, deltas))
                        if deltas[-1].usage:
                            break
                        await put(events)
                except RequestError as error:
                    if not begun:
                        raise
                    events = writer.fail(error.failure)
            await put(events, more=False)

        return cls(write)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._write(scope, receive, send))
        # With the body read, the only message left is that the client has gone.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((writing, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            leaving.cancel()
        if writing.done():
            writing.result()


async def _patiently(answer: Deltas, put: Callable[[bytes], Awaitable[None]]) -> list[Delta]:
    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await put(KEEP_ALIVE)

    keeping_alive = asyncio.create_task(keep_alive())
    try:
        return await anext(answer)
    finally:
        keeping_alive.cancel()

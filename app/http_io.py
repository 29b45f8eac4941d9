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

from slackwater.app.gateway import Gateway
from slackwater.app.sync.dispatch import Deltas
from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Tier
from slackwater.core.results import Delta, collect_output
from slackwater.protocol.common.body import Body, validate
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.options import AFFINITY_HEADER, RequestOptions
from slackwater.protocol.common.sse import KEEP_ALIVE, EventWriter
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.workers_ai.run import query_flag
from slackwater.store.types import Idempotency, Key, Model

T = TypeVar("T")
B = TypeVar("B", bound=Body)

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
    """The dashboard's session cookie, if the request sent that in place of a key."""

    @staticmethod
    def of(request: Request) -> "Caller":
        caller: Caller = request.scope["state"]["caller"]
        return caller

    async def model(self, name: str) -> Model:
        return await self.gateway.directory.model(name, self.key)

    def response_meta(self, model: str, tier: Tier | None = None) -> ResponseMeta:
        service_tier = msgspec.UNSET if tier is None else "flex" if tier is Tier.FLEX else "default"
        return ResponseMeta(self.request_id, int(time.time()), model, service_tier)


class RequestBody:
    """A request's body, in the chunks in which it came: joining 64 MB would stall the event loop."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.chunks: list[bytes] = []
        self.size = 0
        self.began = time.monotonic()

    @classmethod
    async def read(cls, request: Request, limit_mb: int) -> "RequestBody":
        body = cls(Caller.of(request).gateway)
        if int(request.headers.get("content-length", 0)) > limit_mb * MB:
            raise _too_large(limit_mb)
        async for chunk in request.stream():
            body.chunks.append(chunk)
            body.size += len(chunk)
            if body.size > limit_mb * MB:
                raise _too_large(limit_mb)
        return body

    async def parse(self, parser: Callable[[Callable[[], None]], T]) -> T:
        """Run `parser(pause)`: at once if the body is small, and otherwise in a thread that `pause` paces."""
        if self.size <= _INLINE_BYTES:
            return parser(lambda: None)
        return await self.in_thread(lambda: parser(self._gateway.pacer.start(self.began)), self._gateway.parse_threads)

    async def in_thread(self, work: Callable[[], T], small_body_limiter: CapacityLimiter | None = None) -> T:
        return await to_thread.run_sync(
            work, limiter=self._gateway.bulk_threads if self.size > MB else small_body_limiter
        )


def _too_large(limit_mb: int) -> RequestError:
    return RequestError(Kind.TOO_LARGE, f"The body is past the limit of {limit_mb} MB; send it as smaller requests.")


async def read_json(request: Request, parser: Callable[[dict[str, Any]], T], *, optional: bool = False) -> T:
    """Parse the body of any route but `ai/run`. With `optional`, a missing body counts as an empty object."""
    settings = Caller.of(request).gateway.settings
    body = await RequestBody.read(request, min(settings.max_request_mb, settings.max_body_mb))
    return await body.parse(lambda _: parser(read_object(body.chunks, settings) if body.size or not optional else {}))


async def read_body(request: Request, model: type[B], *, optional: bool = False) -> B:
    return await read_json(request, lambda value: validate(model, value), optional=optional)


def idempotency_of(request: Request, parts: Iterable[bytes]) -> Idempotency | None:
    """The request's `Idempotency-Key` with a digest of `parts`, which are read only if that header is present."""
    if (key := request.headers.get("idempotency-key")) is None:
        return None
    if not 1 <= len(key) <= _MAX_IDEMPOTENCY_KEY:
        raise field_error(("Idempotency-Key",), f"must have 1 to {_MAX_IDEMPOTENCY_KEY} characters; send a UUID")
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return Idempotency(key, digest.digest())


def request_options(request: Request, in_body: RequestOptions) -> RequestOptions:
    """What the body asks for, with what the URL, the headers and the key add."""
    return RequestOptions(
        tier=Caller.of(request).key.tier or in_body.tier,
        stream=in_body.stream,
        reject_if_busy=in_body.reject_if_busy or query_flag(request.query_params, "rejectIfBusy"),
        affinity=request.headers.get(AFFINITY_HEADER) or in_body.affinity,
    )


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class DeltaResponse(Response):
    """A response that generates while the client is connected, and is cancelled when the client leaves.

    An error before the first token is raised, so that it gets a real status code.
    """

    def __init__(self, write: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    @classmethod
    def whole(cls, answer: Deltas, render: Callable[[Any], object]) -> "DeltaResponse":
        async def write(scope: Scope, receive: Receive, send: Send) -> None:
            async with aclosing(answer):
                whole = collect_output([delta async for deltas in answer for delta in deltas])
            await json_response(render(whole))(scope, receive, send)

        return cls(write)

    @classmethod
    def streamed(cls, answer: Deltas, writer: EventWriter, tier: Tier = Tier.SYNC) -> "DeltaResponse":
        """A flex stream may wait for hours, so it sends keep-alives. The first of them also sends the 200 status."""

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
                        deltas = await (_next_with_keep_alives(answer, put) if tier is Tier.FLEX else anext(answer))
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
        # The body has been read, so the only ASGI message left is the client's disconnect.
        disconnected = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((writing, disconnected), return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            disconnected.cancel()
        if writing.done():
            writing.result()


async def _next_with_keep_alives(answer: Deltas, put: Callable[[bytes], Awaitable[None]]) -> list[Delta]:
    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await put(KEEP_ALIVE)

    keeping_alive = asyncio.create_task(keep_alive())
    try:
        return await anext(answer)
    finally:
        keeping_alive.cancel()

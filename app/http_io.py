"""What every route does with HTTP: learn who is calling, run blocking work in its threads, and answer."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import msgspec
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from slackwater.app.batches.pacing import LIVE, Pause
from slackwater.app.budget import MAX_WAITING, SMALL_BYTES, Reservation
from slackwater.app.gateway import Gateway
from slackwater.app.json_pieces import json_pieces, vector_bytes
from slackwater.app.sync.dispatch import Deltas
from slackwater.app.threads import Pool
from slackwater.core.errors import RequestError
from slackwater.core.requests import Tier
from slackwater.core.results import Delta, collect_output
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.options import AFFINITY_HEADER, RequestOptions
from slackwater.protocol.common.sse import KEEP_ALIVE, EventWriter
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.workers_ai.run import query_flag
from slackwater.store.types import Idempotency, Key, Model

T = TypeVar("T")
P = ParamSpec("P")

CHUNK_BYTES = 256 << 10
_LOGPROB_BYTES = 200
"""What one log probability takes in a whole answer, as objects and then as JSON."""
_ORDINARY_QUERY_S = 0.01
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
    reservation: Reservation
    session: str | None = field(default=None, repr=False)
    """The dashboard's session cookie, if the request sent that in place of a key."""

    @staticmethod
    def of(request: Request) -> "Caller":
        caller: Caller = request.scope["state"]["caller"]
        return caller

    async def model(self, name: str) -> Model:
        return await self.gateway.directory.model(name, self.key)

    async def query(self, call: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Make a short call to the store. It is paced only if it turns out not to be short."""
        return await self.in_thread(Pool.QUERY, lambda _: call(*arguments, **named), LIVE, _ORDINARY_QUERY_S)

    async def in_thread(self, pool: Pool, work: Callable[[Pause], T], waiting_since: float, free_s: float = 0.0) -> T:
        return await self.gateway.threads.run(self.key.account, pool, self.paced(work, waiting_since, free_s))

    def paced(self, work: Callable[[Pause], T], waiting_since: float, free_s: float = 0.0) -> Callable[[], T]:
        def run() -> T:
            with self.gateway.pacer.pacing(self.key.account, waiting_since, free_s) as pause:
                return work(pause)

        return run

    def response_meta(self, model: str, tier: Tier | None = None) -> ResponseMeta:
        service_tier = msgspec.UNSET if tier is None else "flex" if tier is Tier.FLEX else "default"
        return ResponseMeta(self.request_id, int(time.time()), model, service_tier)


def threaded(route: Callable[P, Response]) -> Callable[P, Awaitable[Response]]:
    """Run a blocking route in its account's threads. FastAPI's own are shared by everyone."""

    @wraps(route)
    async def run(*arguments: P.args, **named: P.kwargs) -> Response:
        request: Any = named["request"]
        return await Caller.of(request).query(route, *arguments, **named)

    return run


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
    has_query = bool(request.scope["query_string"])
    return RequestOptions(
        tier=Caller.of(request).key.tier or in_body.tier,
        stream=in_body.stream,
        reject_if_busy=in_body.reject_if_busy or (has_query and query_flag(request.query_params, "rejectIfBusy")),
        affinity=request.headers.get(AFFINITY_HEADER) or in_body.affinity,
    )


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    encoded = msgspec.json.encode(body)
    return (_LargeResponse if len(encoded) > SMALL_BYTES else Response)(encoded, status, headers, "application/json")


class _LargeResponse(Response):
    """Counts toward the byte budget until it has been read. The server would take it whole and hold it unseen."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if caller := scope["state"].get("caller"):
            caller.reservation.resize(max(caller.reservation.size, len(self.body)))
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for at in range(0, len(self.body), CHUNK_BYTES):
            await send({"type": "http.response.body", "body": self.body[at : at + CHUNK_BYTES], "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class Room(NamedTuple):
    """Among a response's pieces, asks for this much of the byte budget before the next piece is made."""

    size: int


Pieces = Iterator[bytes | Room]


async def chunked_response(
    caller: Caller,
    pieces: Pieces,
    media_type: str = "application/json",
    headers: Mapping[str, str] | None = None,
    *,
    live: bool = False,
) -> Response:
    """Join `pieces` in a thread, a chunk at a time and no faster than the client reads.

    An error in the first chunk is raised, so that it gets a real status code.
    """
    room, ended = caller.reservation, False
    granted = room.size

    def join(pause: Pause) -> tuple[bytearray, Room | None]:
        nonlocal ended
        chunk = bytearray()
        for piece in pieces:
            if not isinstance(piece, Room):
                chunk += piece
            elif piece.size > granted:
                return chunk, piece
            pause()
            if len(chunk) >= CHUNK_BYTES:
                return chunk, None
        ended = True
        return chunk, None

    async def next_chunk(max_waiting: float) -> bytes:
        nonlocal granted
        chunk = bytearray()
        while not ended and len(chunk) < CHUNK_BYTES:
            if live or granted > SMALL_BYTES:
                pool, since = (Pool.LIVE_RENDER, LIVE) if live else (Pool.DOWNLOAD, time.monotonic())
                more, wanted = await caller.in_thread(pool, join, since)
            else:
                more, wanted = await caller.query(join, lambda: None)
            chunk += more
            if wanted:
                await room.wait_for(wanted.size, bulk=True, max_waiting=max_waiting)
                granted = wanted.size
        return bytes(chunk)

    async def chunks(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            for at in range(0, len(chunk), CHUNK_BYTES):
                yield chunk[at : at + CHUNK_BYTES]
            chunk = await next_chunk(math.inf)

    async def drop_pieces() -> None:
        """A client that leaves cancels the response, and that keeps its frames, with a page in them, until a GC."""
        nonlocal pieces
        pieces = iter(())

    first = await next_chunk(MAX_WAITING)
    if ended and len(first) <= SMALL_BYTES:
        return Response(first, 200, headers, media_type)
    return StreamingResponse(chunks(first), 200, headers, media_type, BackgroundTask(drop_pieces))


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
            caller: Caller = scope["state"]["caller"]
            room, arrived, held = caller.reservation, list[Delta](), 0
            async with aclosing(answer):
                async for deltas in answer:
                    arrived += deltas
                    held += sum(_LOGPROB_BYTES * (1 + len(each.top)) for delta in deltas for each in delta.logprobs)
                    if held > CHUNK_BYTES:  # An echoed prompt can have millions of log probabilities.
                        room.resize(max(room.size, held + CHUNK_BYTES))
                        await asyncio.sleep(0)
            whole = collect_output(arrived)
            if (size := vector_bytes(whole)) > SMALL_BYTES // 8 or held > CHUNK_BYTES:
                room.resize(max(room.size, 2 * size + CHUNK_BYTES))
                pieces = json_pieces(whole, lambda output: msgspec.json.encode(render(output)))
                response = await chunked_response(caller, pieces, live=True)
            else:
                response = json_response(render(whole))
            await response(scope, receive, send)

        return cls(write)

    @classmethod
    def streamed(cls, answer: Deltas, writer: EventWriter, tier: Tier = Tier.SYNC) -> "DeltaResponse":
        """A flex stream may wait for hours, so it sends keep-alives. The first of them also sends the 200 status."""

        async def write(scope: Scope, _receive: Receive, send: Send) -> None:
            caller: Caller = scope["state"]["caller"]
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
                        caller.gateway.pacer.note_live(caller.key.account)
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
        caller: Caller = scope["state"]["caller"]
        caller.gateway.pacer.note_live(caller.key.account)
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

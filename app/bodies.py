"""Reading a request's body, which may be compressed: within the size limits, the byte budget and the deadline."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from slackwater.app.batches.pacing import LIVE, Pause
from slackwater.app.budget import MAX_WAITING, SMALL_BYTES, memory_of
from slackwater.app.connection import MIN_PROGRESS_BYTES
from slackwater.app.http_io import Caller
from slackwater.app.threads import Pool
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.body import Body, validate
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.common.limits import MB
from slackwater.protocol.workers_ai.run import query_flag

T = TypeVar("T")
B = TypeVar("B", bound=Body)

# Parsing this much takes about as long as handing it to a thread.
_INLINE_BYTES = 8 << 10
_COPIES = 2
"""A body is held as it came and as it was parsed."""
_MAX_EXPANSION = 24
"""A list of small numbers is the densest honest request, and counts as 20 times its size once it is parsed."""
_PAUSE_EVERY_BYTES = 16 << 10
_RECEIVE_S_PER_BYTE = 0.001 / MB
"""What receiving costs the event loop, where it cannot be timed."""
_COMPRESSED = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATE_BYTES = 64 << 10


class BodyTimeout(RequestError):
    def __init__(self, timeout_s: float) -> None:
        pace = f"less than {MIN_PROGRESS_BYTES >> 10} KB of it came in {timeout_s:g} s"
        super().__init__(Kind.EXPIRED, f"The body stalled: {pace}; send the request again.")


class UnsupportedEncoding(RequestError):
    def __init__(self, encoding: str) -> None:
        problem = f"The body's Content-Encoding is `{printable(encoding, 40)}`, which is not supported"
        super().__init__(Kind.INVALID_REQUEST, f"{problem}; send it uncompressed or as gzip.", "Content-Encoding")


def is_compressed(request: Request) -> bool:
    """If so, `Content-Length` is not the size of what `arriving` gives."""
    encoding = ", ".join(request.headers.getlist("content-encoding")).strip().lower()
    if encoding not in ("", "identity", *_COMPRESSED):
        raise UnsupportedEncoding(encoding)
    return encoding in _COMPRESSED


def arriving(request: Request, waiting_since: float) -> AsyncIterator[bytes]:
    """The body as it comes, decompressed. The caller holds it to a size limit."""
    received = _received(request, waiting_since)
    return _inflated(received, Caller.of(request), waiting_since) if is_compressed(request) else received


async def _inflated(compressed: AsyncIterator[bytes], caller: Caller, waiting_since: float) -> AsyncIterator[bytes]:
    """A piece at a time, so that a body which grows a thousandfold is refused at the limit and holds up nobody."""
    inflater, read, made = zlib.decompressobj(_GZIP_OR_ZLIB), 0, 0
    async for chunk in compressed:
        for at in range(0, len(chunk), _INFLATE_BYTES):
            data, piece = chunk[at : at + _INFLATE_BYTES], b""
            read += len(data)
            while data or (len(piece) == _INFLATE_BYTES and not inflater.eof):
                began = time.monotonic()
                if inflater.eof:  # A gzip file may be several, one after another.
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    piece = inflater.decompress(data, _INFLATE_BYTES)
                except zlib.error:
                    raise _not_as_encoded() from None
                data, made = inflater.unused_data if inflater.eof else inflater.unconsumed_tail, made + len(piece)
                cost_s = time.monotonic() - began
                yield piece
                if read + made > SMALL_BYTES // 8:
                    await asyncio.sleep(caller.gateway.pacer.charge(caller.key.account, waiting_since, cost_s))
            if read > 2 * made + 2 * _INFLATE_BYTES:  # Empty blocks could go on for ever and reach no size limit.
                raise _not_as_encoded()
    if read and not inflater.eof:
        raise _not_as_encoded()


def _not_as_encoded() -> RequestError:
    return field_error((), "is not the whole and valid gzip or deflate data that its Content-Encoding names")


async def _received(request: Request, waiting_since: float) -> AsyncIterator[bytes]:
    """The body as it is sent. Only time spent waiting for the client counts toward the deadline."""
    caller, more = Caller.of(request), True
    timeout_s = caller.gateway.settings.client_timeout_s
    received, goal, left_s = 0, MIN_PROGRESS_BYTES, timeout_s
    while more:
        asked_at = time.monotonic()
        try:
            async with asyncio.timeout(left_s):
                message = await request.receive()
        except TimeoutError:
            raise BodyTimeout(timeout_s) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        data, more = message.get("body", b""), message.get("more_body", False)
        received, left_s = received + len(data), left_s - (time.monotonic() - asked_at)
        if received >= goal:
            goal, left_s = received + MIN_PROGRESS_BYTES, timeout_s
        yield data
        if received > SMALL_BYTES:
            cost_s = len(data) * _RECEIVE_S_PER_BYTE
            await asyncio.sleep(caller.gateway.pacer.charge(caller.key.account, waiting_since, cost_s))


class RequestBody:
    """A request's body, in the chunks in which it came: joining 64 MB would stall the event loop."""

    def __init__(self, request: Request, *, bulk: bool) -> None:
        self._request, self._caller = request, Caller.of(request)
        self._bulk = bulk
        self._began = time.monotonic()
        self.chunks: list[bytes] = []
        self.size = 0

    @classmethod
    async def read(cls, request: Request, limit_mb: int, *, queued: bool = False) -> "RequestBody":
        """Wait for room in the byte budget, and then read. `queued` says that the body is known to be a submit."""
        caller, length, limit = Caller.of(request), int(request.headers.get("content-length", 0)), limit_mb * MB
        if length > limit:
            raise _too_large(limit_mb)
        body = cls(request, bulk=queued or length > caller.gateway.settings.max_request_mb * MB)
        room = caller.reservation
        impatient = not body._bulk and length > _INLINE_BYTES and query_flag(request.query_params, "rejectIfBusy")
        await room.wait_for(_COPIES * length, bulk=body._bulk, max_waiting=0 if impatient else MAX_WAITING)
        async for chunk in arriving(request, body._waiting_since):
            body.size += len(chunk)
            if body.size > limit:
                raise _too_large(limit_mb)
            if body.size > length and queued and _COPIES * body.size > SMALL_BYTES:
                # A submit of unknown length waits for room for the longest, since it must not be refused half way.
                await room.wait_for(_COPIES * (length := limit), bulk=True)
            elif body.size > length:
                room.resize(_COPIES * body.size)
            # A client can send a byte at a time, and each chunk has its overhead.
            body.chunks.append(body.chunks.pop() + chunk if body.chunks and len(body.chunks[-1]) < 4096 else chunk)
        room.resize(_COPIES * body.size)
        return body

    def treat_as_bulk_if_it_has(self, *markers: bytes) -> None:
        """A guess from how the body starts, which chooses only the threads and the pace of its parsing."""
        self._bulk = self._bulk or any(marker in chunk[:4096] for chunk in self.chunks[:1] for marker in markers)

    @property
    def _waiting_since(self) -> float:
        return self._began if self._bulk else LIVE

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Hold this around `parse` and `store`, so that few of an account's bodies are between the two at once."""
        if self.size <= _INLINE_BYTES:
            yield
            return
        small, large = (Pool.QUERY, Pool.SUBMIT) if self._bulk else (Pool.PARSE, Pool.LARGE_PARSE)
        turn = self._caller.gateway.threads.turn(self._caller.key.account, small if self.size <= SMALL_BYTES else large)
        # Asking also makes the server watch the socket again, which it stops doing after a large read.
        if (must_wait := turn.locked()) and await self._request.is_disconnected():
            raise ClientDisconnect
        async with turn:
            if must_wait and await self._request.is_disconnected():
                raise ClientDisconnect
            yield

    async def parse(self, parser: Callable[[Iterable[bytes], Pause], T]) -> T:
        """Run `parser(chunks, pause)`: at once if the body is small, and otherwise in a thread that `pause` paces."""
        if self.size <= _INLINE_BYTES:
            return parser(self.chunks, lambda: None)
        return await self._in_thread(lambda pause: parser(self.paced_chunks(pause), pause), self._waiting_since)

    async def store(self, work: Callable[[Pause], T]) -> T:
        if self.size <= _INLINE_BYTES:
            return await self._caller.query(work, lambda: None)
        return await self._in_thread(work, self._began)

    async def keep(self, parsed: object) -> None:
        """Hold room for what the body became, and for its copy for the worker, in place of the body."""
        self.chunks.clear()
        if self.size <= _INLINE_BYTES:
            return
        limit = _MAX_EXPANSION * self._caller.gateway.settings.max_request_mb * MB
        if self.size <= SMALL_BYTES // 8:
            size = memory_of(parsed, limit)
        else:
            size = await self._in_thread(lambda _: memory_of(parsed, limit), LIVE)
        if size > limit:
            problem = f"The request would take more than {limit // MB} MB of memory; send it as smaller requests."
            raise RequestError(Kind.TOO_LARGE, problem)
        self._caller.reservation.resize(size + self.size)

    def paced_chunks(self, pause: Pause) -> Iterator[bytes]:
        for chunk in self.chunks:
            for at in range(0, len(chunk), _PAUSE_EVERY_BYTES):
                yield chunk[at : at + _PAUSE_EVERY_BYTES]
                pause()

    async def _in_thread(self, work: Callable[[Pause], T], waiting_since: float) -> T:
        return await self._caller.gateway.threads.run_in_turn(self._caller.paced(work, waiting_since))


def _too_large(limit_mb: int) -> RequestError:
    return RequestError(Kind.TOO_LARGE, f"The body is past the limit of {limit_mb} MB; send it as smaller requests.")


async def read_json(request: Request, parser: Callable[[dict[str, Any]], T], *, optional: bool = False) -> T:
    """Parse the body of any route but `ai/run`. With `optional`, a missing body counts as an empty object."""
    settings = Caller.of(request).gateway.settings
    body = await RequestBody.read(request, min(settings.max_request_mb, settings.max_body_mb))
    async with body.turn():
        empty = optional and not body.size
        parsed = await body.parse(lambda chunks, _: parser({} if empty else read_object(chunks, settings)))
        await body.keep(parsed)
    return parsed


async def read_live_json(request: Request, parser: Callable[[dict[str, Any]], T]) -> T:
    """`read_json` for a route that queues nothing, where a key past its rate limit need not be heard out."""
    caller = Caller.of(request)
    if int(request.headers.get("content-length", _INLINE_BYTES + 1)) > _INLINE_BYTES:
        caller.gateway.keys.refuse_if_rate_limited(caller.key)
    return await read_json(request, parser)


async def read_body(request: Request, model: type[B], *, optional: bool = False) -> B:
    return await read_json(request, lambda value: validate(model, value), optional=optional)

"""A small HTTP/1.1 client for the hops that every live request takes.

A general client's redirects, cookies, middleware and URL objects cost more than all the rest of such a hop. This one
writes a request in one system call, and reads no proxy variables.
"""

import asyncio
import math
import re
import socket
import ssl
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import aiohappyeyeballs
import httptools

_PAUSE_PAST_BYTES = 128 << 10
_MAX_HEAD_BYTES = 256 << 10
_NEXT_ADDRESS_S = 0.25
"""How long one address of a host is tried alone, before the next is tried beside it."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class HttpError(Exception):
    """The text holds nothing that either end sent."""


class ConnectFailed(HttpError):
    """The request never reached the server."""


class ConnectionBroke(HttpError):
    """The connection ended before the response did, or the response is not HTTP."""


class ReadTimedOut(HttpError, TimeoutError):
    pass


class _Origin(NamedTuple):
    host: str
    port: int
    tls: bool


class Response:
    """Leave it with `close`. That closes the connection unless the whole response has arrived."""

    def __init__(self, connection: "_Connection", timeout_s: float) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """By lower-case name."""
        self._connection, self._timeout_s = connection, timeout_s
        self._parser: Any = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._head_bytes = 0
        self._complete = self._reusable = False
        self._error: HttpError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def read_some(self) -> bytes:
        """What has arrived of the body since the last call. It is empty only at the end."""
        while not (self._body or self._complete):
            await self._wait()
        data = bytes(self._body)
        self._body.clear()
        self._connection.pause_reading(False)
        return data

    async def read(self) -> bytes:
        parts = []
        while data := await self.read_some():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        if self._parser is not None:
            self._parser = None  # It refers to this response, and the cycle would keep the body until a collection.
            self._connection.release(reusable=self._reusable)

    async def _wait(self) -> None:
        """Wait for the server to send more, or to take more of the request. Raises `HttpError` if it does neither."""
        if self._error:
            raise self._error
        loop, transport = asyncio.get_running_loop(), self._connection.transport
        unsent, self._waiter = transport.get_write_buffer_size(), loop.create_future()
        timer = loop.call_later(self._timeout_s, self._on_timeout, unsent) if self._timeout_s < math.inf else None
        try:
            await self._waiter
        finally:
            self._waiter = None
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _on_timeout(self, unsent_before: int) -> None:
        if self._waiter and not self._waiter.done():
            if self._connection.transport.get_write_buffer_size() >= unsent_before:
                self._error = ReadTimedOut()
            self._wake()

    def _feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._abort()
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                return self._abort()
        self._connection.pause_reading(len(self._body) > _PAUSE_PAST_BYTES)
        self._wake()

    def _abort(self) -> None:
        self._reusable, self._error = False, ConnectionBroke()
        self._connection.abort()
        self._wake()

    def _on_connection_lost(self, *, cleanly: bool) -> None:
        ends_at_close = self.headers.keys().isdisjoint((b"content-length", b"transfer-encoding"))
        self._complete |= bool(self.status) and ends_at_close and cleanly and not self._error
        self._error = self._error or ConnectionBroke()
        self._wake()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ConnectionBroke("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # The final response follows an informational one.
            self.status = status

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if self.status:
            self._complete, self._reusable = True, self._parser.should_keep_alive()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(
        self, opened: set["_Connection"], pool: dict["_Connection", asyncio.TimerHandle], idle_s: float
    ) -> None:
        """It is in `opened` until it is lost, and in `pool` while it is idle."""
        self._opened, self._pool, self._idle_s = opened, pool, idle_s
        self._response: Response | None = None
        self._paused = self._last_request = False

    def send(self, head: bytes, body: bytes, timeout_s: float, *, last: bool) -> Response:
        if self.transport.is_closing():
            raise ConnectionBroke
        self.transport.writelines((head, body) if body else (head,))
        self._response, self._last_request = Response(self, timeout_s), last
        return self._response

    def pause_reading(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def release(self, *, reusable: bool) -> None:
        self._response = None
        if not reusable or self._last_request or self.transport.is_closing() or self.transport.get_write_buffer_size():
            return self.abort()
        self.pause_reading(False)
        self._pool[self] = asyncio.get_running_loop().call_later(self._idle_s, self.abort)

    def abort(self) -> None:
        if self in self._opened:
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self._opened.add(self)

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response._feed(data)
        else:
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._opened.discard(self)
        if timer := self._pool.pop(self, None):
            timer.cancel()
        if self._response:
            self._response._on_connection_lost(cleanly=exc is None)


class HttpClient:
    """It opens as many connections as there are requests at once, and keeps each for `idle_s` after its last."""

    def __init__(self, headers: Mapping[str, str], *, connect_s: float, idle_s: float) -> None:
        self._headers, self._connect_s, self._idle_s = _header_lines(headers), connect_s, idle_s
        self._opened: set[_Connection] = set()
        self._pools: defaultdict[_Origin, dict[_Connection, asyncio.TimerHandle]] = defaultdict(dict)
        """Each origin's idle connections, the latest last, with the timers that close them."""

    async def request(
        self,
        url: str,
        body: bytes | None,
        timeout_s: float,
        *,
        headers: Mapping[str, str] | None = None,
        keep_alive: bool = True,
    ) -> Response:
        """POST `body`, or GET if it is None, and return once the headers have arrived. Raises `HttpError`.

        `timeout_s` bounds each wait for the server, in this call and in the response's reads. It may be `math.inf`.
        """
        origin, target = _split(url)
        start = b"GET %b" % target if body is None else b"POST %bcontent-length: %d\r\n" % (target, len(body))
        more = (_header_lines(headers) if headers else b"") + (b"" if keep_alive else b"connection: close\r\n")
        head = b"%b%b%b\r\n" % (start, self._headers, more)
        while True:
            idle = self._take_idle(origin)
            response = (idle or await self._connect(origin)).send(head, body or b"", timeout_s, last=not keep_alive)
            try:
                while not response.status:
                    await response._wait()
                return response
            except BaseException as error:
                response.close()
                # The server may have been closing the idle connection. Only a GET is safe to send twice.
                if not (idle and body is None and isinstance(error, ConnectionBroke)):
                    raise

    def close(self) -> None:
        for connection in list(self._opened):
            connection.abort()

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        while pool := self._pools.get(origin):
            connection, timer = pool.popitem()
            timer.cancel()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self, origin: _Origin) -> _Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._connect_s):
                addresses = await loop.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
                _, connection = await loop.create_connection(
                    lambda: _Connection(self._opened, self._pools[origin], self._idle_s),
                    sock=await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_S),
                    ssl=_tls() if origin.tls else None,
                    server_hostname=origin.host if origin.tls else None,
                )
        except OSError as error:
            raise ConnectFailed(type(error).__name__) from None
        return connection


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


@lru_cache(maxsize=1024)
def _split(url: str) -> tuple[_Origin, bytes]:
    """The URL's origin, and what follows the method in a request for it, up to the end of the `host` header."""
    try:
        parts = urlsplit(url)
        host, tls = (parts.hostname or "").encode("idna").decode(), parts.scheme == "https"
        origin = _Origin(host, parts.port or (443 if tls else 80), tls)
    except ValueError:
        raise ConnectFailed("an invalid URL") from None
    path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="%/?=&:@!$'()*+,;")
    authority = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    return origin, f"{path} HTTP/1.1\r\nhost: {authority}\r\n".encode()


def _header_lines(headers: Mapping[str, str]) -> bytes:
    if any(_CONTROL_CHARACTER.search(name + value) for name, value in headers.items()):
        raise ConnectFailed("a header with a control character")
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

"""One client's connection: uvicorn's HTTP/1.1, with the limits that an ASGI application cannot enforce.

An application never sees a request whose headers do not end, the body of a request that it has already refused, or a
response that lies unread in the transport's buffer.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MIN_PROGRESS_BYTES = 64 << 10
"""What a client must send or read within each timeout, unless less than that is left."""
MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED = 16
_FEED_BYTES = 16 << 10
_DISCARD_BYTES_PER_S = 64 << 20
_UNSENT_BYTES = 128 << 10


class _ResponseTransport:
    """Sends a response's headers in one write with the start of its body, if that follows at once.

    uvicorn writes them apart, and the first write wakes the client, which delays the second.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held: bytes | None = None
        """None until the first write, and empty once that has been sent."""

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._held = data
            self._loop.call_soon(self._flush)
        else:
            held, self._held = self._held, b""
            self._transport.write(held + data)

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._held and not self.is_closing():
            self.write(b"")


class Connection(HttpToolsProtocol):
    timeout_s: ClassVar[float]
    _discard_at: ClassVar[float] = 0.0
    """When the next bytes of a refused request's body may be read. All connections share this."""

    @classmethod
    def with_timeout(cls, timeout_s: float) -> type["Connection"]:
        """A class for uvicorn's `http` option."""
        return type(cls.__name__, (cls,), {"timeout_s": timeout_s})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_deadline: asyncio.TimerHandle | None = None
        self._write_deadline: asyncio.TimerHandle | None = None
        self._in_body = False
        self._unparsed_bytes = 0
        """Received since the parser last gave up a request or some of a body. It keeps headers and trailers whole."""
        # The kernel would otherwise take megabytes for a reader that has stalled, and hide a slow one's progress.
        with suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._start_read_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_read_deadline()
        self._stop_write_deadline()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._in_body and self.cycle.response_complete:
            self._slow_discarding(len(data))
        view: Any = memoryview(data)
        for start in range(0, len(data), _FEED_BYTES):
            if self.transport.is_closing():
                return
            self._unparsed_bytes += len(part := view[start : start + _FEED_BYTES])
            super().data_received(part)
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
            elif self._unparsed_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The URL and headers are past the limit of {MAX_HEADER_BYTES >> 10} KB.")
        if self.cycle is None or self.cycle.response_complete:
            self._start_read_deadline()

    def on_headers_complete(self) -> None:
        self._in_body, self._unparsed_bytes = True, 0
        self._stop_read_deadline()
        if not self.flow.write_paused:
            self._stop_write_deadline()
        super().on_headers_complete()
        self.cycle.transport = _ResponseTransport(self.transport, self.loop)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()
        self._start_write_deadline()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_deadline()
        if self.cycle is not None and self.cycle.response_complete:
            self._start_write_deadline()

    def _slow_discarding(self, size: int) -> None:
        """Most clients send the whole body before they read a refusal, so it must be read, but not at any speed."""
        shared = type(self)
        shared._discard_at = max(shared._discard_at, self.loop.time()) + size / _DISCARD_BYTES_PER_S
        self.flow.pause_reading()
        self.loop.call_at(shared._discard_at, self._resume_discarding)

    def _resume_discarding(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _start_read_deadline(self) -> None:
        """The next request's headers must end by then. A request that is being served has a deadline of its own."""
        if self._read_deadline is None:
            self._read_deadline = self.loop.call_later(self.timeout_s, self.transport.close)

    def _stop_read_deadline(self) -> None:
        if self._read_deadline is not None:
            self._read_deadline.cancel()
            self._read_deadline = None

    def _start_write_deadline(self) -> None:
        if self._write_deadline is None and (unsent := self.transport.get_write_buffer_size()):
            self._write_deadline = self.loop.call_later(self.timeout_s, self._abort_if_stalled, unsent)

    def _abort_if_stalled(self, unsent_before: int) -> None:
        """Closing would wait for the buffer to be read. The application sees an abort as the client leaving."""
        self._write_deadline = None
        if self.transport.get_write_buffer_size() > max(unsent_before - MIN_PROGRESS_BYTES, 0):
            self.transport.abort()
        else:
            self._start_write_deadline()

    def _stop_write_deadline(self) -> None:
        if self._write_deadline is not None:
            self._write_deadline.cancel()
            self._write_deadline = None

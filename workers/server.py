"""The worker's internal HTTP server, which answers the gateway. Raw ASGI, because every sync token passes here."""

import asyncio
import hmac
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, MutableMapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import msgspec
import uvicorn

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.protocol.internal import CONTENT_TYPE, GENERATE_PATH, Call, decode_call, encode_frame
from slackwater.workers.backend import Backend

log = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_NO_CAPACITY = Failure(Kind.NO_CAPACITY, "Capacity temporarily exceeded, please try again.")
_INTERNAL = Failure(Kind.INTERNAL, "The worker failed while answering; its log has the cause.")
_HEADERS = [(b"content-type", CONTENT_TYPE.encode())]
_KEEP_ALIVE_S = 3600
"""Longer than the gateway keeps a connection, so that we never close one that it is about to use."""
_SHUTDOWN_S = 3


class WorkerApp:
    def __init__(self, backend: Backend, token: str, max_requests: int) -> None:
        self._backend = backend
        self._authorization = f"Bearer {token}".encode()
        self._max_requests = max_requests
        self._requests = 0
        self._sequences = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if not hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._authorization):
            return await _refuse(send, 401)
        if (scope["method"], scope["path"]) != ("POST", GENERATE_PATH):
            return await _refuse(send, 404)
        try:
            call = decode_call(await _read_body(receive))
        except msgspec.DecodeError:
            return await _refuse(send, 400)

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        if not self._has_room(call):
            return await send({"type": "http.response.body", "body": encode_frame(_NO_CAPACITY)})
        self._requests += 1
        self._sequences += call.request.sampling.n
        answer = asyncio.create_task(self._answer(call, send))
        try:
            # With the body read, the only message left says that the answer is complete or the caller has gone.
            await receive()
        finally:
            answer.cancel()
            self._requests -= 1
            self._sequences -= call.request.sampling.n

    def _has_room(self, call: Call) -> bool:
        """Queued work is not counted: it gives up its slots at once."""
        if call.reject_if_busy and self._sequences and self._sequences + call.request.sampling.n > self._backend.slots:
            return False
        return self._requests < self._max_requests

    async def _answer(self, call: Call, send: Send) -> None:
        held: list[bytes] = []
        try:
            async with aclosing(self._backend.generate(call.request, call.tier, call.account)) as deltas:
                async for delta in deltas:
                    if call.stream and delta.usage is None:
                        await send({"type": "http.response.body", "body": encode_frame(delta), "more_body": True})
                    else:
                        held.append(encode_frame(delta))
        except RequestError as error:
            held.append(encode_frame(error.failure))
        except Exception:
            log.exception("A sync request failed.")
            held.append(encode_frame(_INTERNAL))
        await send({"type": "http.response.body", "body": b"".join(held)})


async def _read_body(receive: Receive) -> bytes:
    parts = []
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)


async def _refuse(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second to refresh a Date header that we do not send."""
        await self.stop.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker decides what a signal means."""
        yield


@asynccontextmanager
async def listening(app: WorkerApp) -> AsyncIterator[str]:
    """Serve on a free loopback port, and give its URL."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_S,
    )
    server = _Server(config)
    with socket.create_server(("127.0.0.1", 0), backlog=config.backlog) as listener:
        # Accepted sockets inherit this. Without it a token could wait 40 ms for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.stop.set()
            await serving

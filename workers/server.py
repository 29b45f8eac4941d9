"""The worker's internal HTTP server, for gateways and decode replicas. Raw ASGI, since every sync token passes here."""

import asyncio
import hmac
import itertools
import logging
import secrets
import socket
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator, MutableMapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

import msgspec
import uvicorn

from slackwater.core.activity import Timing
from slackwater.core.errors import Failure, Kind, RequestError, StartupError
from slackwater.core.invalid_output import billed_usage
from slackwater.core.logs import request_id, request_log
from slackwater.core.requests import Tier
from slackwater.core.results import Delta, Usage
from slackwater.protocol import internal, kv_transfer
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.protocol.internal import Call, LiveRequest, TokenizerRequest, decode_call, encode_frame
from slackwater.protocol.kv_transfer import BlocksCall, NixlLease
from slackwater.workers.backends.interface import (
    Attached,
    Backend,
    BlockSource,
    CountsTokens,
    Disaggregated,
    PrefillReplica,
)
from slackwater.workers.backends.partial_usage import PartialUsage
from slackwater.workers.shares import Shares
from slackwater.workers.validation import OutputValidator

log = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

MAX_STALL_S = 30.0
"""How long, in all, an answer may wait for its reader. What the backend makes meanwhile is all that piles up for it."""

_STALLED = Failure(Kind.CANCELLED, "The stream was dropped because it was not being read; read it as it arrives.")
_ABORTED = Failure(Kind.CANCELLED, "The request was aborted.")
_NO_CAPACITY = Failure(Kind.NO_CAPACITY, f"The model is at capacity; try again shortly, {OR_QUEUE_IT}.")
_INTERNAL = Failure(Kind.INTERNAL, "The worker failed while answering; its log has the cause.")
_CONTENT_TYPE = (b"content-type", internal.CONTENT_TYPE.encode())
_KEEP_ALIVE_S = 3600
"""Longer than the gateway keeps a connection, so that we never close one that it is about to use."""
_SHUTDOWN_S = 1
_WRITE_BYTES = 1 << 18
_MAX_TIMINGS = 10_000


class _FrameWriter:
    """The response to a call that was accepted."""

    def __init__(self, send: Send, load: int, call_id: bytes) -> None:
        self._send, self._load, self.call_id = send, load, call_id
        self._started = False

    async def start(self) -> None:
        if not self._started:
            self._started = True
            headers = [
                _CONTENT_TYPE,
                (internal.LOAD_HEADER.encode(), b"%d" % self._load),
                (internal.CALL_ID_HEADER.encode(), self.call_id),
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, frames: bytes, *, last: bool = False) -> None:
        await self.start()
        await self._send({"type": "http.response.body", "body": frames, "more_body": not last})


class WorkerApp:
    def __init__(
        self, backend: Backend, token: str, max_requests: int, beside_queue: Callable[[], bool | None]
    ) -> None:
        """`beside_queue` says whether queued work is running. It is None while another program has the device: a
        request that was slowed by that would make the queue look harmless.
        """
        self.requests: Counter[Tier] = Counter()
        self.timings: deque[Timing] = deque(maxlen=_MAX_TIMINGS)
        """The latest sync requests' latencies. `reporter.report` empties it."""
        self._beside_queue = beside_queue
        self._backend = backend
        self._attached = backend if isinstance(backend, Attached) else None
        self._disaggregated = backend if isinstance(backend, Disaggregated) else None
        self._validator = OutputValidator()
        self._token = token
        self._authorization = f"Bearer {token}".encode()
        # Each tier has room of its own, so flex calls that wait for hours never turn a sync request away.
        self._places = {tier: Shares(max_requests) for tier in Tier}
        self._slots = {tier: Shares(backend.slots) for tier in Tier}
        # From a random start, so that an abort for an earlier worker at this address names no call of this one.
        self._call_ids = itertools.count(secrets.randbits(96))
        self._aborts: dict[bytes, asyncio.Future[None]] = {}
        self._draining = False
        self._idle = asyncio.Event()

    async def drain(self) -> None:
        """Take no more calls, and return once those in hand are answered."""
        self._draining = True
        while self.requests.total():
            self._idle.clear()
            await self._idle.wait()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers, path = dict(scope["headers"]), scope["path"]
        if not hmac.compare_digest(headers.get(b"authorization", b""), self._authorization):
            return await _send_status(send, 401)
        if path == internal.ABORT_PATH and scope["method"] == "POST":
            if (aborted := self._aborts.get(await _read_body(receive))) and not aborted.done():
                aborted.set_result(None)
            return await _send_status(send, 200)
        exporter = None
        if path in kv_transfer.PATHS and scope["method"] == "POST":
            exporter = self._disaggregated.exporter if self._disaggregated else None
            if not exporter or headers.get(kv_transfer.FORMAT_HEADER.encode()) != exporter.format.encode():
                return await _send_status(send, kv_transfer.INCOMPATIBLE)
            if path != kv_transfer.PREFILL_PATH:  # These go on during a drain, so that transfers in hand can finish.
                return await _export(exporter, path, await _read_body(receive), send)
        if self._draining or (self._attached and not self._attached.reachable):
            return await _send_status(send, internal.DRAINING)
        if scope["method"] != "POST" or not (exporter or path in internal.PATHS):
            return await _send_status(send, 404)
        try:
            call = decode_call(await _read_body(receive), internal.GENERATE_PATH if exporter else path)
        except msgspec.DecodeError:
            return await _send_status(send, 400)
        if call.model not in (None, self._backend.model.name):
            return await _send_status(send, 421)

        request_id.set(call.request_id)
        frames = _FrameWriter(send, self.requests[call.tier], b"%x" % next(self._call_ids))
        # The gateway counts a death against a call only once it has the headers. They delay the first token, so they
        # wait where the call cannot kill this process: an attached server is sent its request first.
        if not self._attached:
            await frames.start()
        if not self._has_room(call):
            return await frames.write(encode_frame(_NO_CAPACITY), last=True)
        with self._holding(call):
            work = _prefill(exporter, call, frames) if exporter else self._answer(call, frames)
            last_frames = await self._run(work, frames, receive)
        # The place is free by now, so this write may wait for as long as the gateway keeps the connection.
        if last_frames is not None:
            await frames.write(last_frames, last=True)

    async def _run(self, work: Coroutine[Any, Any, bytes], frames: _FrameWriter, receive: Receive) -> bytes | None:
        """Run a call until it ends, is aborted or stalls. Returns its last frames, or None if the caller has gone."""
        (partial_usage := PartialUsage()).make_current()
        answer = asyncio.create_task(work)
        self._aborts[frames.call_id] = aborted = asyncio.get_running_loop().create_future()
        tasks: list[asyncio.Future[Any]] = [answer, aborted]
        try:
            await asyncio.sleep(0)  # The backend gets the call before anything else is set up.
            await frames.start()
            stalled = asyncio.create_task(_keep_alive(frames))
            gone = asyncio.ensure_future(receive())  # With the body read, the only message left is the disconnect.
            tasks += [stalled, gone]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            if gone.done():
                return None
            answer.cancel()
            await asyncio.wait([answer])
            return encode_frame(_STALLED if stalled.done() else _ABORTED, await partial_usage.read())
        finally:
            del self._aborts[frames.call_id]
            for task in tasks:
                task.cancel()

    def _has_room(self, call: Call[LiveRequest]) -> bool:
        if call.reject_if_busy and not self._slots[call.tier].has_room(call.account, self._slots_of(call)):
            return False
        return self._places[call.tier].has_room(call.account)

    def _slots_of(self, call: Call[LiveRequest]) -> int:
        """A call with more choices than there are slots runs them in turns."""
        return min(call.request.choices, self._backend.slots)

    @contextmanager
    def _holding(self, call: Call[LiveRequest]) -> Iterator[None]:
        self.requests[call.tier] += 1
        self._places[call.tier].take(call.account)
        self._slots[call.tier].take(call.account, slots := self._slots_of(call))
        try:
            yield
        finally:
            self.requests[call.tier] -= 1
            self._places[call.tier].give_back(call.account)
            self._slots[call.tier].give_back(call.account, slots)
            self._idle.set()

    def _generate(self, call: Call[LiveRequest]) -> AsyncGenerator[Delta, None]:
        if isinstance(call.request, TokenizerRequest):
            return _tokenize(self._backend, call.request, call.account)
        if call.prefill_url and self._disaggregated:
            prefill = PrefillReplica(call.prefill_url, self._token)
            deltas = self._disaggregated.generate(call.request, call.tier, call.account, prefill=prefill)
        else:
            deltas = self._backend.generate(call.request, call.tier, call.account)
        return self._validator.validated(call.request, call.account, deltas)

    async def _answer(self, call: Call[LiveRequest], frames: _FrameWriter) -> bytes:
        """Send the deltas of a stream as they come, and return the frames that end the response."""
        held: list[bytes] = []
        began, outcome = time.monotonic(), "abandoned"
        first_at, beside_queue = None, None if call.path == internal.TOKENIZER_PATH else self._beside_queue()
        try:
            async with aclosing(self._generate(call)) as deltas:
                async for delta in deltas:
                    first_at = first_at or time.monotonic()
                    if delta.usage and call.tier is Tier.SYNC and beside_queue is not None:
                        later = delta.usage.completion_tokens / call.request.choices - 1
                        per_token_s = (time.monotonic() - first_at) / later if later > 0 else None
                        self.timings.append(Timing(beside_queue, first_at - began, per_token_s))
                    if call.stream and delta.usage is None:
                        await frames.write(encode_frame(delta))
                    else:
                        held.append(encode_frame(delta))
            outcome = "ok"
        except RequestError as error:
            # What was held back is dropped, so that the gateway is free to ask another worker.
            held, outcome = [encode_frame(error.failure, billed_usage(error.failure))], error.failure.kind
        except Exception:
            log.exception("A sync request failed.")
            held, outcome = [encode_frame(_INTERNAL)], _INTERNAL.kind
        finally:
            fields = {"model": self._backend.model.name, "ms": round(1000 * (time.monotonic() - began), 1)}
            request_log.info("generation", extra={"fields": {**fields, "outcome": outcome}})
        return b"".join(held)


async def _tokenize(backend: Backend, request: TokenizerRequest, account: str) -> AsyncGenerator[Delta, None]:
    if isinstance(backend, Attached):
        answer = await backend.tokenize(request)
    elif request.route == "count" and isinstance(backend, CountsTokens):
        answer = str(await backend.count_tokens(request.chat(), account))
    else:
        problem = f"This model runs on the built-in engine, which has no {request.route}"
        raise RequestError(Kind.INVALID_REQUEST, f"{problem}; use the model's tokenizer yourself.", "model")
    yield Delta(text=answer, finish_reason="stop", usage=Usage())


async def _prefill(exporter: BlockSource, call: Call[LiveRequest], frames: _FrameWriter) -> bytes:
    """Send a decode replica the progress of its prompt, and return the frames that end the response."""
    assert not isinstance(call.request, TokenizerRequest), "the call was decoded as a generation"
    try:
        async with aclosing(exporter.prefill(call.request, call.account)) as deltas:
            async for delta in deltas:
                await frames.write(encode_frame(delta))
    except RequestError as error:
        return encode_frame(error.failure)
    return b""


async def _export(exporter: BlockSource, path: str, body: bytes, send: Send) -> None:
    if path == kv_transfer.RELEASE_PATH:
        return await _send_status(send, 200 if exporter.release(body) else kv_transfer.GONE)
    try:
        call = msgspec.msgpack.decode(body, type=BlocksCall)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return await _send_status(send, 400)
    async with exporter.export(call) as blocks:
        if isinstance(blocks, NixlLease):
            await _send_bytes(send, internal.CONTENT_TYPE, memoryview(msgspec.msgpack.encode(blocks)))
        elif blocks:
            await _send_bytes(send, kv_transfer.BYTES_TYPE, blocks)
        else:
            await _send_status(send, kv_transfer.GONE)


async def _send_bytes(send: Send, content_type: str, data: memoryview) -> None:
    """In parts, so that streams go on meanwhile. A reader that stalls has its connection closed."""
    headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    with suppress(TimeoutError):
        async with asyncio.timeout(MAX_STALL_S):
            for at in range(0, len(data), _WRITE_BYTES):
                part = bytes(data[at : at + _WRITE_BYTES])
                await send({"type": "http.response.body", "body": part, "more_body": at + len(part) < len(data)})
                await asyncio.sleep(0)


async def _keep_alive(frames: _FrameWriter) -> None:
    """Send empty frames, and return if the reader stalls. A write waits only while the connection's buffers are full.

    The waits are summed, so a reader that takes a little now and then is dropped too.
    """
    left_s = MAX_STALL_S
    with suppress(TimeoutError):
        while True:
            await asyncio.sleep(internal.KEEP_ALIVE_S)
            began = time.monotonic()
            async with asyncio.timeout(left_s):
                await frames.write(internal.EMPTY_FRAME)
            left_s -= time.monotonic() - began


async def _read_body(receive: Receive) -> bytes:
    parts = []
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)


async def _send_status(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own main loop wakes ten times a second to refresh a Date header that we do not send."""
        await self.stop.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker decides what a signal means."""
        yield


@asynccontextmanager
async def listening(app: WorkerApp, host: str, port: int) -> AsyncIterator[int]:
    """Serve `app`, and yield the port that it listens on. A `port` of 0 picks a free one."""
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
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=config.backlog)
    except OSError as error:
        raise StartupError(
            f"A worker cannot listen ({error.strerror}); check --worker-host and --worker-port."
        ) from None
    with listener:
        # Accepted sockets inherit this. Without it a token could wait 40 ms for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.stop.set()
            await serving

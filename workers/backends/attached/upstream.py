"""HTTP to an attached server, with each failure classified as the server's fault or the request's."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any

import msgspec

from slackwater.core.attachments import Attachment
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.http_client import ConnectFailed, HttpClient, HttpError, Response

_CONNECT_S = 5.0
_IDLE_CONNECTION_S = 3.0  # uvicorn drops an idle one after 5 s
_MAX_LINE_BYTES = 2 << 20
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum model length|too large to process|input length", re.IGNORECASE
)
_UNAVAILABLE_STATUSES = (401, 403, 408, 429, 502, 503, 504)
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class ServerUnavailable(Exception):
    """The server gave no answer, or broke one off. The text holds nothing that the server wrote."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class NoConnection(ServerUnavailable):
    """The request never reached the server."""


class ReadTimeout(ServerUnavailable):
    """The server sent no part of an answer for too long."""

    def __init__(self, timeout_s: float) -> None:
        super().__init__(f"silent for {timeout_s:g} s")


class KVCacheFull(ServerUnavailable):
    """The server's running requests together overflowed the KV cache that they share."""


class ServerError(Exception):
    """The server failed in a way that may be its own fault or the request's."""


class NotFound(ServerError):
    """The server has no such route, or no such model."""


class Upstream:
    """Each call adds `headers` to its request. A `timeout_s` of `math.inf` means no read timeout."""

    def __init__(self, attachment: Attachment) -> None:
        self.root = attachment.root
        self.keeps_connections = True
        key = {"authorization": f"Bearer {attachment.key.strip()}"} if attachment.key else {}
        headers = key | {"content-type": "application/json", "accept": "*/*", "user-agent": "slackwater"}
        self._client = HttpClient(headers, connect_s=_CONNECT_S, idle_s=_IDLE_CONNECTION_S)

    async def aclose(self) -> None:
        self._client.close()

    async def read(
        self, path: str, body: object = None, timeout_s: float = 30.0, *, headers: Mapping[str, str] | None = None
    ) -> bytes:
        async with self._request(path, body, timeout_s, headers) as response, asyncio.timeout(_finite(timeout_s)):
            return await response.read()

    async def json(
        self, path: str, body: object = None, timeout_s: float = 30.0, *, headers: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        return _answer(await self.read(path, body, timeout_s, headers=headers))

    async def events(
        self,
        path: str,
        body: object,
        timeout_s: float,
        progress: Callable[[], int],
        *,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Closing this closes the connection, which is how every one of these servers is told to stop.

        It times out unless an event changes `progress()`, so comments and empty events do not keep a stream alive.
        """
        async with self._request(path, body, timeout_s, headers, self.keeps_connections) as response:
            before, deadline, rest = progress(), time.monotonic() + timeout_s, b""
            # The last line need not end in a line break.
            while received := await response.read_some() or (b"\n" if rest else b""):
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    field, _, data = line.partition(b":")
                    if field == b"error":
                        raise _error_in({"error": _object(data)})
                    if field == b"data" and data.strip() != b"[DONE]":
                        yield _answer(data)
                    elif line.startswith(b'{"error"'):  # A plain error body, under the status 200.
                        _answer(line)
                if len(rest) > _MAX_LINE_BYTES:
                    raise ServerError("a line that is too long")
                if (now := progress()) != before:
                    before, deadline = now, time.monotonic() + timeout_s
                elif time.monotonic() > deadline:
                    raise ReadTimeout(timeout_s)

    @asynccontextmanager
    async def _request(
        self, path: str, body: object, timeout_s: float, headers: Mapping[str, str] | None, keep: bool = True
    ) -> AsyncIterator[Response]:
        url, data = self.root + path, None if body is None else msgspec.json.encode(body)
        try:
            with closing(
                await self._client.request(url, data, timeout_s, headers=headers, keep_alive=keep)
            ) as response:
                if response.status != 200:
                    async with asyncio.timeout(_finite(timeout_s)):
                        text = (await response.read()).decode(errors="replace")
                    try:
                        raise _classify(response.status, msgspec.json.decode(text))
                    except (msgspec.DecodeError, RecursionError):
                        raise _classify(response.status, text) from None
                yield response
        except ConnectFailed:
            raise NoConnection("no connection") from None
        except TimeoutError:
            raise ReadTimeout(timeout_s) from None
        except HttpError:
            raise ServerUnavailable("the connection broke") from None


def _finite(timeout_s: float) -> float | None:
    return None if timeout_s == math.inf else timeout_s


def _object(data: bytes) -> dict[str, Any]:
    try:
        return _decode_object(data.decode(errors="replace"))
    except (msgspec.DecodeError, RecursionError):
        raise ServerError("an answer that is not a JSON object") from None


def _answer(data: bytes) -> dict[str, Any]:
    answer = _object(data)
    if answer.get("error"):
        raise _error_in(answer)
    return answer


def _error_in(answer: dict[str, Any]) -> Exception:
    code = answer["error"].get("code") if isinstance(answer["error"], dict) else None
    return _classify(code if isinstance(code, int) else 500, answer)


def _classify(status: int, payload: Any) -> Exception:
    if status in _UNAVAILABLE_STATUSES:
        return ServerUnavailable(f"HTTP {status}", status)
    while isinstance(payload, dict) and (
        inner := payload.get("error") or payload.get("message") or payload.get("detail")
    ):
        payload = inner
    text = str(payload)[:500].removesuffix(".")
    if status == 500 and "Context size has been exceeded" in text:  # llama.cpp then fails all running requests.
        return KVCacheFull("its KV cache is full", status)
    if _TOO_LONG.search(text):
        return RequestError(
            Kind.CONTEXT_LENGTH_EXCEEDED, f"The prompt is past the model's maximum context length: {text}."
        )
    if status == 501 or (400 <= status < 500 and status != 404):
        return RequestError(Kind.INVALID_REQUEST, f"The model's server refused the request: {text}.")
    return (NotFound if status == 404 else ServerError)(f"HTTP {status}: {text}")

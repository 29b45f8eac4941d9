"""Sends a webhook to an untrusted receiver: to a checked address only, and within one deadline."""

import asyncio
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

import httpx

from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import RequestError
from slackwater.workers.pinned import send_pinned

# The time that an attempt has left once the process is told to stop.
_STOP_GRACE_S = 1.0
_EXCERPT_BYTES, _EXCERPT_S = 500, 0.25


@dataclass(frozen=True, slots=True)
class ReceiverResponse:
    outcome: str
    """For logs and the store, so it holds nothing from the URL and nothing that the receiver wrote."""
    status: int | None = None
    retry_after_s: float = 0.0
    excerpt: bytes = b""
    """The start of the response's body. Only the operator may see it."""


class Sender:
    def __init__(self, guard: AddressGuard, timeout_s: float, stop: threading.Event) -> None:
        self.timeout_s = timeout_s
        self._guard = guard
        self._stop = stop
        self._tls = httpx.create_ssl_context()

    def post(self, url: str, headers: Mapping[str, str], body: bytes, *, trusted: bool) -> ReceiverResponse:
        # httpx's own timeouts are per read, so a receiver could drip bytes for ever; cancelling a task covers it all.
        # `asyncio.run` would wait for a stuck DNS look-up when it closes the loop.
        with closing(asyncio.new_event_loop()) as loop:
            try:
                return loop.run_until_complete(self._send_with_deadline(url, headers, body, trusted))
            except RequestError:
                return ReceiverResponse("address is not public, nor in --webhook-allow")
            except (TimeoutError, httpx.TimeoutException):
                return ReceiverResponse("timed out")
            except (httpx.ConnectError, ssl.SSLError) as error:
                return ReceiverResponse("TLS handshake failed" if _is_tls(error) else "could not connect")
            except httpx.TransportError:
                return ReceiverResponse("no valid HTTP answer")
            except (httpx.InvalidURL, UnicodeError):
                return ReceiverResponse("invalid URL")
            except OSError:
                return ReceiverResponse("host name did not resolve")
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())

    async def _send_with_deadline(
        self, url: str, headers: Mapping[str, str], body: bytes, trusted: bool
    ) -> ReceiverResponse:
        deadline = time.monotonic() + self.timeout_s
        sending = asyncio.create_task(self._send(url, headers, body, trusted))
        while not sending.done() and not self._stop.is_set() and time.monotonic() + _STOP_GRACE_S < deadline:
            await asyncio.wait([sending], timeout=0.2)
        return await asyncio.wait_for(sending, min(deadline - time.monotonic(), _STOP_GRACE_S))

    async def _send(self, url: str, headers: Mapping[str, str], body: bytes, trusted: bool) -> ReceiverResponse:
        addresses = await asyncio.to_thread(self._guard.resolve, url, trusted=trusted)
        sent, connect_s = {**headers, "content-type": "application/json"}, self.timeout_s / len(addresses)
        # A bare transport, unlike a client, follows no redirect, takes no proxy from the environment and logs no URL.
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            response = await send_pinned(transport, "POST", httpx.URL(url), addresses, sent, body, connect_s=connect_s)
            status, retry_after_s = response.status_code, _retry_after_s(response.headers.get("retry-after", ""))
            return ReceiverResponse(f"HTTP {status}", status, retry_after_s, await _excerpt(response))


async def _excerpt(response: httpx.Response) -> bytes:
    """The status has decided the attempt, so a body that is slow, endless or broken changes nothing."""
    excerpt = b""
    with suppress(TimeoutError, httpx.TransportError):
        async with asyncio.timeout(_EXCERPT_S):
            async for chunk in response.aiter_raw():
                if len(excerpt := excerpt + chunk) >= _EXCERPT_BYTES:
                    break
    await response.aclose()
    return excerpt[:_EXCERPT_BYTES]


def _is_tls(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ssl.SSLError) or _is_tls(error.__cause__ or error.__context__))


def _retry_after_s(value: str) -> float:
    """Retry-After is a count of seconds or a date. Anything else asks for nothing."""
    if value.isascii() and value.isdigit():
        return float(value)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0

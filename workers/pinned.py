"""HTTP requests pinned to IP addresses that the address guard has checked, which defeats DNS rebinding."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress

import httpx


async def send_pinned(
    transport: httpx.AsyncHTTPTransport,
    method: str,
    url: httpx.URL,
    addresses: Sequence[str],
    headers: Mapping[str, str],
    body: bytes = b"",
    *,
    connect_s: float,
) -> httpx.Response:
    """Send the request to the first of `addresses` that accepts a connection within `connect_s`.

    The Host header, SNI and the certificate check keep the URL's own host name. The response's body is left unread.
    """
    sent = {**headers, "host": url.netloc.decode(), "user-agent": "Slackwater"}
    if url.userinfo:
        sent["authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    extensions = {"sni_hostname": url.raw_host.decode().removesuffix("."), "timeout": {"connect": connect_s}}

    async def send_to(address: str) -> httpx.Response:
        request = httpx.Request(method, url.copy_with(host=address), headers=sent, content=body, extensions=extensions)
        return await transport.handle_async_request(request)

    for address in addresses[:-1]:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await send_to(address)
    return await send_to(addresses[-1])

"""A request to an address that the guard has checked, so that no second look-up can lead elsewhere."""

import base64
from collections.abc import Mapping

import httpx


def pinned_request(
    method: str, url: httpx.URL, address: str, headers: Mapping[str, str], body: bytes, connect_s: float
) -> httpx.Request:
    """It connects to `address`; the Host header, SNI and the certificate check keep the URL's own host."""
    sent = {**headers, "host": url.netloc.decode(), "user-agent": "Slackwater"}
    if url.userinfo:
        sent["authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    extensions = {"sni_hostname": url.raw_host.decode().removesuffix("."), "timeout": {"connect": connect_s}}
    return httpx.Request(method, url.copy_with(host=address), headers=sent, content=body, extensions=extensions)

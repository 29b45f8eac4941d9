"""Which server a `Client` calls, and with which key."""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from slackwater.core.config import load_settings
from slackwater.core.errors import SlackwaterError
from slackwater.core.local_server import admin_key_path, local_url, read_admin_key


class Server(NamedTuple):
    url: str
    key: str
    may_use_proxy: bool


def find_server(url: str | None, key: str | None) -> Server:
    """Fill in what is not given. The admin key goes only to the address in the settings, and through no proxy."""
    url, key = url or os.environ.get("SLACKWATER_URL"), key or os.environ.get("SLACKWATER_API_KEY")
    if url and key:
        return Server(url, key, not is_loopback(url))
    settings = load_settings({}, os.environ)
    own_url = local_url(settings)
    if url and url.rstrip("/") != own_url:
        raise SlackwaterError(
            f"There is no key; pass one, or set SLACKWATER_API_KEY. The admin key is sent only to {own_url}."
        )
    if not (key := key or read_admin_key(settings)):
        raise SlackwaterError(f"There is no key in {admin_key_path(settings)}; pass one, or set SLACKWATER_API_KEY.")
    return Server(own_url, key, False)


def is_loopback(url: str) -> bool:
    try:
        return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    except ValueError:
        return False

"""The server that a command calls."""

import os
from collections.abc import Mapping
from typing import Any

from slackwater.client import Client
from slackwater.client.discovery import is_loopback
from slackwater.core.errors import SlackwaterError
from slackwater.core.local_server import admin_key_path, local_url, read_admin_key
from slackwater.core.settings import Settings


def connect(settings: Settings) -> Client:
    """A client that does not retry, because a user is waiting for the command."""
    url = os.environ.get("SLACKWATER_URL") or local_url(settings)
    key = os.environ.get("SLACKWATER_API_KEY") or settings.admin_key
    if not key and not is_loopback(url) and url.rstrip("/") != local_url(settings):
        raise SlackwaterError("The saved admin key stays on this machine; set SLACKWATER_API_KEY for SLACKWATER_URL.")
    if not (key := key or read_admin_key(settings)):
        raise SlackwaterError(
            f"There is no key in {admin_key_path(settings)}; set SLACKWATER_API_KEY to the admin key."
        )
    return Client(url, key, retry_s=0)


def call(settings: Settings, method: str, path: str, body: Mapping[str, object] | None) -> Any:
    """`path` is what follows /admin/."""
    with connect(settings) as client:
        return client.call(method, f"/admin/{path}", body)

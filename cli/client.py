"""The server that a command calls."""

import os
from collections.abc import Mapping
from typing import Any

from slackwater.cli.keys import admin_key_path, read_admin_key
from slackwater.cli.network import local_url
from slackwater.client import Client
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings


def server_url(settings: Settings) -> str:
    return os.environ.get("SLACKWATER_URL") or local_url(settings)


def connect(settings: Settings) -> Client:
    """A client that does not retry, because a user is waiting for the command."""
    key = os.environ.get("SLACKWATER_API_KEY") or read_admin_key(settings)
    if key is None:
        raise SlackwaterError(
            f"There is no key in {admin_key_path(settings)}; set SLACKWATER_API_KEY to the admin key."
        )
    return Client(server_url(settings), key, retry_s=0)


def call(settings: Settings, method: str, path: str, body: Mapping[str, object] | None) -> Any:
    """`path` is what follows /admin/."""
    with connect(settings) as client:
        return client.call(method, f"/admin/{path}", body)

"""One call to a running server's admin API."""

import json
import os
from collections.abc import Mapping
from typing import Any

import httpx

from slackwater.cli.keys import admin_key_path, read_admin_key
from slackwater.cli.network import local_url
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings


def call(settings: Settings, method: str, path: str, body: Mapping[str, object] | None) -> Any:
    """The answer's JSON, or its text if it is CSV. `path` is what follows /admin/."""
    url = os.environ.get("SLACKWATER_URL") or local_url(settings)
    key = os.environ.get("SLACKWATER_API_KEY") or read_admin_key(settings)
    if key is None:
        raise SlackwaterError(
            f"There is no key in {admin_key_path(settings)}; set SLACKWATER_API_KEY to the admin key."
        )
    try:
        response = httpx.request(
            method,
            f"{url.rstrip('/')}/admin/{path}",
            headers={b"authorization": f"Bearer {key}".encode(), b"content-type": b"application/json"},
            content=None if body is None else json.dumps(body),
            timeout=60,
        )
    except httpx.LocalProtocolError:
        raise SlackwaterError("The key must be one line of text; check SLACKWATER_API_KEY.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SlackwaterError(f"Cannot reach Slackwater at {url} ({error}); start it, or set SLACKWATER_URL.") from None
    if response.headers.get("content-type", "").startswith("text/csv"):
        return response.text
    try:
        answer = response.json()
        if response.is_error:
            raise SlackwaterError(answer["errors"][0]["message"])
        return answer
    except (ValueError, LookupError, TypeError):
        raise SlackwaterError(f"{url} did not answer as Slackwater does; check SLACKWATER_URL.") from None

"""The client side of a model's run-time controls."""

import json
import os
from collections.abc import Mapping
from urllib.parse import quote

import httpx

from slackwater.cli.keys import admin_key_path, read_admin_key
from slackwater.cli.network import local_url
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings


def exchange(settings: Settings, model: str, changes: Mapping[str, object]) -> str:
    """Apply the changes, if there are any, and return the model's controls as JSON."""
    url = os.environ.get("SLACKWATER_URL") or local_url(settings)
    key = os.environ.get("SLACKWATER_API_KEY") or read_admin_key(settings)
    if key is None:
        raise SlackwaterError(
            f"There is no key in {admin_key_path(settings)}; set SLACKWATER_API_KEY to the admin key."
        )
    try:
        response = httpx.request(
            "PATCH" if changes else "GET",
            f"{url.rstrip('/')}/admin/models/{quote(model, safe='')}/controls",
            headers={b"authorization": f"Bearer {key}".encode(), b"content-type": b"application/json"},
            content=json.dumps(changes) if changes else None,
            timeout=60,
        )
    except httpx.LocalProtocolError:
        raise SlackwaterError("The key must be one line of text; check SLACKWATER_API_KEY.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SlackwaterError(f"Cannot reach Slackwater at {url} ({error}); start it, or set SLACKWATER_URL.") from None
    try:
        body = response.json()
        if response.is_error:
            raise SlackwaterError(body["errors"][0]["message"])
        return json.dumps(body, indent=2)
    except (ValueError, LookupError, TypeError):
        raise SlackwaterError(f"{url} did not answer as Slackwater does; check SLACKWATER_URL.") from None

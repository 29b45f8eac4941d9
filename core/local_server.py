"""The address and the admin key of the server that a machine's settings describe."""

from pathlib import Path

from slackwater.core.addresses import http_url
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""The wildcard addresses, each with its loopback address."""


def local_url(settings: Settings) -> str:
    return http_url(ANY_ADDRESS.get(settings.host, settings.host), settings.port)


def admin_key_path(settings: Settings) -> Path:
    return settings.data_dir / "admin.key"


def read_admin_key(settings: Settings) -> str | None:
    """The configured admin key, or else the saved one."""
    if settings.admin_key:
        return settings.admin_key
    path = admin_key_path(settings)
    try:
        return path.read_text().strip() or None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SlackwaterError(f"Cannot read the admin key from {path}: {error.strerror}.") from None

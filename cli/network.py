"""The gateway's socket, and how this machine reaches it."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings

_BACKLOG = 2048


def local_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def bind(settings: Settings) -> socket.socket:
    """Take the port without listening yet, so that clients are refused, not left hanging, while models download."""
    with _explained(settings):
        listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((settings.host, settings.port))
    return listener


def listen(listener: socket.socket, settings: Settings) -> None:
    with _explained(settings):
        listener.listen(_BACKLOG)


@contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {settings.port} is taken; stop the program that has it, or choose another with --port."
        else:
            message = f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}); check --host and --port."
        raise StartupError(message) from None

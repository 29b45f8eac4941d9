"""The gateway's socket, and this machine's addresses."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from urllib.parse import urlsplit

from slackwater.core.errors import StartupError
from slackwater.core.local_server import ANY_ADDRESS
from slackwater.core.settings import Settings

_BACKLOG = 2048


def address_towards_store(settings: Settings) -> str:
    """The address from which this machine reaches the database, and so most likely the one that gateways can reach."""
    try:
        return _address_towards(urlsplit(settings.store_url).hostname or "127.0.0.1")
    except OSError:
        raise StartupError("Cannot tell which address gateways reach this machine on; set --worker-host.") from None


def address_for_ranks(settings: Settings) -> str:
    """The address at which the ranks of a replica's other hosts can reach those of this one."""
    if settings.node_rank and settings.worker_host and settings.worker_host not in ANY_ADDRESS:
        return settings.worker_host
    try:
        master = str(socket.getaddrinfo(settings.master_addr, None)[0][4][0])
        own = _address_towards(master) if settings.node_rank else master
    except OSError as error:
        raise StartupError(f"There is no route to --master-addr {settings.master_addr} ({error.strerror}).") from None
    if ip_address(master).is_loopback and settings.master_addr not in (master, "localhost"):
        fix = "give --master-addr as an IP address"
        raise StartupError(f"Here {settings.master_addr} means {master}, which no other host can reach: {fix}.")
    return own


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It only chooses a route: no packet is sent.
        return str(probe.getsockname()[0])


def bind(settings: Settings) -> socket.socket:
    """Take the port without listening yet, so that clients are refused, not left hanging, while models download."""
    with _explain_errors(settings):
        listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((settings.host, settings.port))
    return listener


def listen(listener: socket.socket, settings: Settings) -> None:
    with _explain_errors(settings):
        listener.listen(_BACKLOG)


@contextmanager
def _explain_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {settings.port} is taken; stop the program that has it, or choose another with --port."
        else:
            message = f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}); check --host and --port."
        raise StartupError(message) from None

"""The address guard: where a webhook may be sent, and an image fetched from."""

import ipaddress
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from slackwater.core.errors import Kind, RequestError, StartupError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Resolver = Callable[[str], Sequence[str]]

MAX_URL_LENGTH = 2048

_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# Older Pythons call most of this block, which is kept for protocol use, global.
_IETF_PROTOCOLS = ipaddress.IPv4Network("192.0.0.0/24")


@dataclass(frozen=True, slots=True)
class HostPort:
    host: str
    port: int


def parse_url(url: str, param: str = "webhook_url") -> HostPort:
    """The host and port of a webhook URL. Errors never quote the URL, which may carry a secret."""

    def refusal(fix: str) -> RequestError:
        return RequestError(Kind.INVALID_REQUEST, f"`{param}` must {fix}.", param)

    if len(url) > MAX_URL_LENGTH:
        raise refusal(f"be at most {MAX_URL_LENGTH} characters long")
    if not re.fullmatch(r"[!-~]*", url) or "\\" in url:
        raise refusal("be ASCII with no spaces or backslashes: percent-encode the path and write the host in punycode")
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").removesuffix("."), parts.port
    except ValueError:
        raise refusal("have a valid host and port") from None
    if parts.scheme not in ("http", "https"):
        raise refusal("start with http:// or https://")
    if port == 0 or not (_literal(host) or _HOST_NAME.fullmatch(host)):
        raise refusal("have a valid host and port")
    return HostPort(host, port or (443 if parts.scheme == "https" else 80))


def resolve_host(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class AddressGuard:
    """A trusted caller (the admin key) may name any address. Others may name only public or allow-listed ones."""

    def __init__(self, allow: Iterable[str] = (), resolver: Resolver = resolve_host) -> None:
        """Each of `allow` is an address, a network such as 10.0.0.0/8, or a host name."""
        self._resolver = resolver
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        self._names: set[str] = set()
        for entry in allow:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                name = entry.lower().removesuffix(".")
                if not _HOST_NAME.fullmatch(name):
                    raise StartupError(
                        f"--webhook-allow takes an address, a network such as 10.0.0.0/8 or a host name, not {entry!r}."
                    ) from None
                self._names.add(name)

    def check(self, url: str, *, trusted: bool, param: str = "webhook_url") -> None:
        """Raise `RequestError` for a URL that is malformed or plainly off limits. It makes no DNS query."""
        host = parse_url(url, param).host
        if trusted or host in self._names:
            return
        known = [address] if (address := _literal(host)) else []
        if host == "localhost" or host.endswith(".localhost"):
            known = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]
        if known and not any(map(self._permits, known)):
            raise _off_limits(param)

    def resolve(self, url: str, *, trusted: bool, param: str = "webhook_url") -> list[str]:
        """The addresses that the URL may be reached at. Connect to one of these, never to the name again.

        Raises `RequestError` if there is none, and `OSError` if the name does not resolve.
        """
        host = parse_url(url, param).host
        literal = _literal(host)
        addresses = [literal] if literal else [ipaddress.ip_address(found) for found in self._resolver(host)]
        if not (trusted or host in self._names):
            addresses = [address for address in addresses if self._permits(address)]
        if not addresses:
            raise _off_limits(param)
        return [str(address) for address in dict.fromkeys(addresses)]

    def _permits(self, address: Address) -> bool:
        address = _unwrap(address)
        return _is_public(address) or any(address in network for network in self._networks)


def _off_limits(param: str) -> RequestError:
    message = f"`{param}` must name a public address; ask the operator to add a private one to --webhook-allow."
    return RequestError(Kind.INVALID_REQUEST, message, param)


def _literal(host: str) -> Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    # Resolvers also read 127.1, 0x7f000001 and 2130706433 as addresses.
    with suppress(OSError):
        return ipaddress.IPv4Address(socket.inet_aton(host))
    return None


def _unwrap(address: Address) -> Address:
    """The IPv4 address that an IPv6 address stands for, if it stands for one."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and not address.is_multicast and address not in _IETF_PROTOCOLS


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def redact_url(url: str) -> str:
    """The URL without its user, password and query, which often hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

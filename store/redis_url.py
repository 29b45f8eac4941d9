"""The one reader of the Redis URL. redis-py and kombu each read a URL in their own way, so neither sees the user's."""

import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import redis
import redis.asyncio

from slackwater.core.errors import StartupError

_FORMS = "must look like redis://:password@host:6379/0, rediss://… for TLS, or unix:///path?db=0"
_ESCAPES = "write /, ?, # and @ in a password as %2F, %3F, %23 and %40"
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("db", "username", "password", *_TLS_OPTIONS)


@dataclass(frozen=True, slots=True)
class RedisAddress:
    host: str
    port: int
    socket_path: str | None
    db: int
    username: str | None
    password: str | None = field(repr=False)
    tls: dict[str, Any] | None
    """redis-py's `ssl_*` arguments, which kombu takes too. None without TLS."""

    @classmethod
    def parse(cls, url: str) -> "RedisAddress":
        """Raises `StartupError` for a URL that cannot work. No message quotes the URL, which may hold a password."""
        try:
            parts = urlsplit(url)
            port, pairs = parts.port, parse_qsl(parts.query, keep_blank_values=True)
            (parts.hostname or "").encode("idna")
        except ValueError:
            raise _refusal(f"{_FORMS}; {_ESCAPES}") from None
        local = parts.scheme == "unix"
        if not url.startswith(("redis://", "rediss://", "unix://")) or (local and (parts.hostname or not parts.path)):
            raise _refusal(_FORMS)
        if parts.fragment or port == 0 or not re.fullmatch(r"[\w.:%-]*", parts.hostname or ""):
            raise _refusal(f"{_FORMS}; {_ESCAPES}")
        if local and re.search(r"[;\0]", unquote(parts.path)):  # kombu reads `;` as the start of another URL.
            raise _refusal("names a socket whose path has a semicolon or NUL; move the socket")
        if any(name not in _OPTIONS for name, _ in pairs):
            raise _refusal(f"has an option that is not one of {', '.join(_OPTIONS)}; {_ESCAPES}")
        inline = {"username": parts.username, "password": parts.password, "db": "" if local else parts.path.strip("/")}
        options = {name: unquote(value) for name, value in inline.items() if value}
        for name, value in pairs:
            if options.setdefault(name, value) != value:
                raise _refusal(f"gives two values for `{name}`; keep one")
        if not re.fullmatch(r"[0-9]{1,9}", db := options.get("db", "0")):
            raise _refusal(f"must name its database by a number, as in /0 or ?db=0; {_ESCAPES}")
        if parts.scheme != "rediss" and not options.keys().isdisjoint(_TLS_OPTIONS):
            raise _refusal("has TLS options, so it must start with rediss://")
        return cls(
            host=parts.hostname or "localhost",
            port=port or 6379,
            socket_path=unquote(parts.path) if local else None,
            db=int(db),
            username=options.get("username") or None,
            password=options.get("password") or None,
            tls=_tls(options) if parts.scheme == "rediss" else None,
        )

    @property
    def verifies_server(self) -> bool:
        return bool(self.tls and self.tls["ssl_check_hostname"])

    def client(self, **options: Any) -> redis.Redis:
        return redis.Redis.from_pool(redis.ConnectionPool(**self._arguments(redis), **options))

    def async_client(self, **options: Any) -> redis.asyncio.Redis:
        # The ordinary pool fails when it is used up, which would let a burst switch the shared rate limits off.
        pool = redis.asyncio.BlockingConnectionPool(**self._arguments(redis.asyncio), **options)
        return redis.asyncio.Redis.from_pool(pool)

    @property
    def kombu_url(self) -> str:
        """The address in kombu's spelling. For TLS, kombu must also be given `tls`."""
        login = f"{quote(self.username or '', safe='')}:{quote(self.password or '', safe='')}@"
        if self.socket_path:
            return f"redis+socket://{login}{quote(self.socket_path)}?virtual_host={self.db}"
        return f"redis://{login}{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/{self.db}"

    def _arguments(self, library: Any) -> dict[str, Any]:
        login = {"db": self.db, "username": self.username, "password": self.password}
        if self.socket_path:
            return {**login, "path": self.socket_path, "connection_class": library.UnixDomainSocketConnection}
        tls = {**self.tls, "connection_class": library.SSLConnection} if self.tls else {}
        return {**login, "host": self.host, "port": self.port, **tls}


def _tls(options: dict[str, str]) -> dict[str, Any]:
    """Both checks are always stated, because the libraries' defaults differ from each other and between releases."""
    mode = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    check_hostname = options.get("ssl_check_hostname", "true").lower()
    if mode not in ("required", "optional", "none") or check_hostname not in ("true", "false"):
        raise _refusal("must set ssl_cert_reqs to required or none, and ssl_check_hostname to true or false")
    files = {name: options[name] for name in _TLS_FILES if name in options}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ssl_ca_certs" in files:
            context.load_verify_locations(files["ssl_ca_certs"])
    except (OSError, ValueError):
        raise _refusal("must give, as ssl_ca_certs, a readable PEM file of certificates") from None
    try:
        if files.keys() - {"ssl_ca_certs"}:
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(files.get("ssl_certfile", ""), files.get("ssl_keyfile"), password="")
    except (OSError, ValueError):
        raise _refusal(
            "must give, as ssl_certfile and ssl_keyfile, a PEM certificate and its unencrypted key"
        ) from None
    return files | {
        "ssl_cert_reqs": ssl.CERT_NONE if mode == "none" else ssl.CERT_REQUIRED,
        "ssl_check_hostname": mode != "none" and check_hostname == "true",
    }


def _refusal(problem: str) -> StartupError:
    return StartupError(f"The Redis URL {problem}.")

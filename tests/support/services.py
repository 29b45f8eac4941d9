"""Private PostgreSQL and Redis servers, and a webhook receiver, all on loopback.

`python -m tests.support.services [PROGRAM…]` installs the programs that this machine lacks from conda-forge into
.tools/: those named, or all that the quick tests need.
"""

import asyncio
import json
import os
import pwd
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
PACKAGES = {
    "initdb": "postgresql",
    "redis-server": "redis-server",
    "docker-compose": "docker-compose",
    "llama-server": "llama.cpp",
    "ollama": "ollama",
}
_FOR_SLOW_TESTS = {"ollama"}
_BUILDS = {"llama.cpp": "llama.cpp * cpu*", "ollama": "ollama * cpu*"}
_PORTS = iter(range(21_000, 32_768))
PLAIN_HTTP = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""The `verify` of a client that only speaks HTTP. It trusts nobody, which saves loading the system's certificates."""


def wait_for(condition: Callable[[], T], timeout_s: float = 60.0) -> T:
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_s} s")
        time.sleep(0.02)
    return value


def free_port() -> int:
    """A TCP port that stays free until its caller listens on it, also across that server's restarts.

    It lies below the range from which the system hands out ports. The UDP port of the same number is held for as long
    as this process lives, which keeps other test processes from choosing it.
    """
    for port in _PORTS:
        with suppress(OSError), socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as claim:
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            claim.detach()
            return port
    raise RuntimeError("No port is free.")


def find_program(name: str) -> Path | None:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [*os.get_exec_path(), *debian, TOOLS / PACKAGES[name] / "bin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def program(name: str) -> Path:
    found = find_program(name)
    if found is None:
        raise RuntimeError(f"{name} is not installed; run `python -m tests.support.services {name}`.")
    return found


def install(package: str, prefix: Path) -> None:
    print(f"Installing {package} from conda-forge into {prefix}")
    package = _BUILDS.get(package, package)
    if micromamba := shutil.which("micromamba"):
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", str(prefix)]
        subprocess.run([micromamba, "create", "--root-prefix", str(TOOLS / "mamba"), *options, package], check=True)
        return
    import rattler

    async def solve_and_install() -> None:
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    asyncio.run(solve_and_install())


class Server:
    """A child process with a folder and a port of its own, which it keeps across restarts."""

    stop_signal = signal.SIGKILL
    start_s = 60.0

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="slackwater-test-"))
        self.process: subprocess.Popen[bytes] | None = None
        self.run_as: dict[str, Any] = {}

    def command(self) -> list[Any]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        return dict(os.environ)

    def answers(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("ab") as output:
            process = subprocess.Popen(
                self.command(), cwd=self.folder, env=self.environment(), stdout=output, stderr=output, **self.run_as
            )
        self.process = process
        wait_for(lambda: process.poll() is not None or self.answers(), self.start_s)
        if process.poll() is not None:
            raise RuntimeError(f"{self.command()[0]} did not start:\n{log.read_text()}")

    def stop(self) -> None:
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGQUIT

    def __init__(self) -> None:
        super().__init__()
        self.bin = program("initdb").resolve().parent
        if os.geteuid() == 0:
            self._drop_root()
        initdb = [self.bin / "initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.run_as)

    def _drop_root(self) -> None:
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        self.run_as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        if not all(folder.stat().st_mode & stat.S_IXOTH for folder in self.bin.parents):
            # It lies somewhere private, such as /root. A copy would not do: conda's build has its prefix compiled in.
            install("postgresql", self.folder / "postgresql")
            self.bin = self.folder / "postgresql" / "bin"

    def command(self) -> list[Any]:
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]

    def answers(self) -> bool:
        import psycopg

        with suppress(psycopg.OperationalError):
            self._execute("SELECT 1")
            return True
        return False

    def url(self, name: str) -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    @contextmanager
    def database(self, template: str = "template1") -> Iterator[str]:
        """The URL of a new database: an empty one, or a copy of the database named `template`."""
        name = f"test_{uuid.uuid4().hex}"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield self.url(name)
        finally:
            self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _execute(self, statement: str) -> None:
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


class Redis(Server):
    """It saves nothing, so it comes back from `stop` and `start` empty."""

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self) -> list[Any]:
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def answers(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(16).startswith(b"+PONG")
        return False


@dataclass(frozen=True)
class Post:
    path: str
    headers: dict[str, str]
    """Names are in lower case."""
    body: bytes

    @property
    def event(self) -> dict[str, Any]:
        return json.loads(self.body)

    def verify(self, secret: str) -> dict[str, Any]:
        from standardwebhooks import Webhook

        return Webhook(secret).verify(self.body, self.headers)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


class Receiver:
    """Records each POST, then answers with `respond(post)`, which a test may replace and which may block."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.posts: list[Post] = []
        self.respond: Callable[[Post], Reply] = lambda _: Reply()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["content-length"]))
                post = Post(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
                receiver.posts.append(post)
                reply = receiver.respond(post)
                with suppress(OSError):
                    self.send_response(reply.status)
                    for name, value in {"content-length": str(len(reply.body)), **reply.headers}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(reply.body)

            def log_message(self, *_: object) -> None:
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Listener(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/hook"

    def of_type(self, ending: str) -> list[Post]:
        return [post for post in self.posts if post.event["type"].endswith(ending)]

    def wait(self, ending: str = "", count: int = 1, timeout_s: float = 60.0) -> list[Post]:
        """The posts whose event type ends so, such as "batch.succeeded", once there are `count` of them."""
        wait_for(lambda: len(self.of_type(ending)) >= count, timeout_s)
        return self.of_type(ending)

    def __enter__(self) -> "Receiver":
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in PACKAGES if name not in _FOR_SLOW_TESTS]:
        if find_program(name) is None:
            install(PACKAGES[name], TOOLS / PACKAGES[name])
        print(f"{name}: {program(name)}", file=sys.stderr)

"""One URL means the same to the doorbell, the rate limiter, Celery and `doctor`, against a real Redis."""

import asyncio
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from urllib.parse import quote

import pytest
import redis
from kombu.exceptions import OperationalError

from slackwater.cli.commands import doctor
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.store.accounts.rates import Charge, TokenBuckets
from slackwater.store.queue import doorbell
from slackwater.workers.tasks.broker import _create_app
from tests.support.services import Redis

PASSWORD = "hunter2 /?#@;+%41é"
LOGIN = f":{quote(PASSWORD, safe='')}@"


class GuardedRedis(Redis):
    def command(self):
        return [*super().command(), "--unixsocket", self.folder / "r.sock"]


class TlsFront(socketserver.ThreadingTCPServer):
    """Serves TLS in front of Redis, and keeps what clients send after the handshake."""

    daemon_threads = True

    def __init__(self, context, redis_port):
        super().__init__(("127.0.0.1", 0), None)
        self.context, self.redis_port, self.received, self.connections = context, redis_port, [], 0

    def finish_request(self, request, _):
        self.connections += 1
        with (
            suppress(OSError),
            self.context.wrap_socket(request, server_side=True) as client,
            socket.create_connection(("127.0.0.1", self.redis_port)) as server,
        ):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                self.received += [data] * (source is client)
                (server if source is client else client).sendall(data)


@pytest.fixture(scope="module")
def server():
    with GuardedRedis() as server:
        with redis.Redis("127.0.0.1", server.port) as client:
            client.config_set("requirepass", PASSWORD)
        server.ca, key = server.folder / "ca.pem", server.folder / "key.pem"
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=redis -addext"
        command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-out", server.ca, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server.ca, key)
        with TlsFront(context, server.port) as server.front:
            threading.Thread(target=server.front.serve_forever, args=(0.02,), daemon=True).start()
            yield server
            server.front.shutdown()


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    for name in doorbell.REDIS_TIMEOUTS:
        monkeypatch.setitem(doorbell.REDIS_TIMEOUTS, name, 30)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # Loading the system's certificates for each connection is slow.


def url_of(server, form):
    tls = server.front.server_address[1]
    return form.format(login=LOGIN, port=server.port, tls=tls, ca=server.ca, folder=server.folder)


def ring(url):
    with closing(doorbell.Doorbell(None, url)) as bell:
        bell.ring("m")


def charge(url):
    async def take():
        buckets = TokenBuckets(url)
        await buckets.take([Charge("b", 1, 1)])
        await buckets.close()

    asyncio.run(take())


def publish(url):
    with _create_app(url) as app, suppress(OperationalError, redis.RedisError):
        app.conf.broker_transport_options |= {"socket_connect_timeout": 30, "socket_timeout": 30}
        app.send_task("slackwater.deliver_webhook")


@pytest.mark.parametrize(
    "form",
    [
        "redis://{login}127.0.0.1:{port}/2",
        "redis://default{login}127.0.0.1:{port}?db=2",
        "unix://{login}{folder}/r.sock?db=2",
        "rediss://{login}127.0.0.1:{tls}/?db=2&ssl_ca_certs={ca}",
        "rediss://{login}127.0.0.1:{tls}/2?ssl_cert_reqs=none",
    ],
)
def test_every_client_reaches_the_same_database(server, form):
    url = url_of(server, form)
    with redis.Redis("127.0.0.1", server.port, db=2, password=PASSWORD) as client:
        client.flushall()
        client.config_resetstat()
        for use in (ring, charge, publish):
            use(url)
        assert client.info("commandstats")["cmdstat_publish"]["calls"] == 1
        assert (client.exists("slackwater:rate:b"), client.llen("slackwater")) == (1, 1)
    verdicts = [finding.verdict for finding in doctor._redis(Settings(redis_url=url))]
    assert verdicts == (["ok", "note"] if "none" in form else ["ok"])


@pytest.mark.parametrize(
    "form", ["rediss://{login}127.0.0.1:{tls}/0", "rediss://{login}localhost:{tls}/0?ssl_ca_certs={ca}"]
)
def test_no_client_sends_the_password_to_an_unknown_certificate_or_to_another_hosts(server, form, caplog):
    url, front = url_of(server, form), server.front
    front.received.clear()
    for use in (ring, charge, publish):
        before = front.connections
        use(url)
        assert front.connections > before
    with pytest.raises(SlackwaterError, match="ssl_ca_certs=FILE"):
        list(doctor._redis(Settings(redis_url=url)))
    assert front.received == []
    assert caplog.text.count("certificate verify failed") == 2 and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("form", "reason"),
    [("redis://:hunter2@127.0.0.1:{port}", "password"), ("redis://{login}127.0.0.1:{port}/99", "out of range")],
)
def test_doctor_gives_the_servers_reason_for_a_refusal(server, form, reason):
    with pytest.raises(SlackwaterError, match=reason) as refusal:
        list(doctor._redis(Settings(redis_url=url_of(server, form))))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("hunter2", "must look like"),
        ("amqp://:hunter2@127.0.0.1", "must look like"),
        ("redis://:hunter2@127.0.0.1:99999", "must look like"),
        ("redis://:hunter2@[::1", "must look like"),
        ("redis://:hunter2@a..b", "must look like"),
        ("unix://", "must look like"),
        ("redis://:hunter2/x@127.0.0.1", "%2F"),
        ("redis://:1#hunter2@127.0.0.1", "%23"),
        ("redis://:1?hunter2@127.0.0.1", "%3F"),
        ("redis://:hunter2@127.0.0.1/first", "by a number"),
        ("redis://:hunter2@127.0.0.1?db=-1", "by a number"),
        ("redis://:hunter2@127.0.0.1/1?db=2", "two values for `db`"),
        ("redis://:hunter2@127.0.0.1?timeout=1", "not one of"),
        ("redis://:hunter2@127.0.0.1?ssl_ca_certs=/ca.pem", "rediss://"),
        ("rediss://:hunter2@127.0.0.1?ssl_cert_reqs=maybe", "required or none"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_certs=/missing.pem", "PEM file"),
        ("rediss://:hunter2@127.0.0.1?ssl_keyfile=/missing.pem", "ssl_certfile"),
    ],
)
def test_a_url_that_cannot_work_is_refused_at_the_start_and_by_doctor(url, reason, tmp_path):
    for start in (Store.open, lambda settings: list(doctor._redis(settings))):
        with pytest.raises(StartupError, match=reason) as refusal:
            start(Settings(data_dir=tmp_path, redis_url=url))
        assert "hunter2" not in str(refusal.value)

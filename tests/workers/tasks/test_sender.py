import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate

import pytest

from slackwater.core.addresses import AddressGuard
from slackwater.workers.tasks.sender import Sender
from tests.support.services import Receiver, Reply, free_port


def post(url, *, resolver=lambda _: ["127.0.0.1"], allow=("127.0.0.0/8",), timeout_s=30.0, stop=None):
    sender = Sender(AddressGuard(allow, resolver), timeout_s, stop or threading.Event())
    return sender.post(url, {}, b"{}", trusted=False)


@contextmanager
def endless(start, piece):
    """A server that sends `start`, and then `piece` until its client leaves."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with suppress(OSError), server.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(start)
                while True:
                    connection.sendall(piece)
                    time.sleep(0.02)

        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"


def test_it_connects_to_the_address_it_checked_and_keeps_the_host_name(receiver):
    answers = iter([["127.0.0.1"], ["127.0.0.2"]])
    answer = post(f"http://me:p%40ss@hook.test:{receiver.port}/a?b=%2F", resolver=lambda _: next(answers))
    (sent,) = receiver.posts
    assert (answer.status, sent.path, sent.headers["host"]) == (200, "/a?b=%2F", f"hook.test:{receiver.port}")
    assert sent.headers["authorization"] == "Basic bWU6cEBzcw=="
    assert list(answers) == [["127.0.0.2"]]


def test_a_name_that_resolves_to_a_private_address_gets_no_connection(receiver):
    assert "not public" in post(f"http://hook.test:{receiver.port}/", allow=()).outcome
    assert receiver.posts == []


def test_the_next_address_is_tried_when_one_refuses(receiver):
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", receiver.port))
        assert post(f"http://hook.test:{receiver.port}/", resolver=lambda _: ["127.0.0.2", "127.0.0.1"]).status == 200


def test_tls_names_and_verifies_the_host_rather_than_its_address(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=hook.test -addext subjectAltName=DNS:hook.test"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate, key)
    context.sni_callback = lambda _, name, __: names.append(name)
    with Receiver(context) as receiver:
        assert post(f"https://hook.test:{receiver.port}/").outcome == "TLS handshake failed"
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert post(f"https://other.test:{receiver.port}/").outcome == "TLS handshake failed"
        assert post(f"https://hook.test:{receiver.port}/").status == 200
    assert (names, len(receiver.posts)) == (["hook.test", "other.test", "hook.test"], 1)


def test_no_redirect_is_followed_and_no_proxy_is_used(receiver, monkeypatch):
    with Receiver() as elsewhere:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.url)
        monkeypatch.setenv("no_proxy", "")
        receiver.respond = lambda _: Reply(307, {"location": elsewhere.url})
        assert post(receiver.url).status == 307
    assert elsewhere.posts == []


def test_a_receiver_that_drips_its_headers_meets_the_deadline():
    with endless(b"HTTP/1.1 200 OK\r\nx: ", b"x") as url:
        assert post(url, timeout_s=0.3).outcome == "timed out"


def test_a_stop_cuts_an_attempt_short():
    stop = threading.Event()
    stop.set()
    with endless(b"HTTP/1.1 200 OK\r\nx: ", b"x") as url:
        assert post(url, timeout_s=3600, stop=stop).outcome == "timed out"


def test_a_stuck_resolver_meets_the_deadline():
    release = threading.Event()
    answer = post("http://hook.test/", resolver=lambda _: release.wait() and [], timeout_s=0.2)
    release.set()
    assert answer.outcome == "timed out"


def test_an_endless_body_is_not_read():
    with endless(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 1024) as url:
        assert post(url).status == 200


def test_failures_to_reach_a_receiver_are_named():
    def no_such_name(_):
        raise socket.gaierror

    assert post("http://hook.test/", resolver=no_such_name).outcome == "host name did not resolve"
    assert post(f"http://127.0.0.1:{free_port()}/").outcome == "could not connect"
    with endless(b"", b"nonsense\r\n\r\n") as url:
        assert post(url).outcome == "no valid HTTP answer"


def test_retry_after_is_read_as_seconds_or_as_a_date(receiver):
    in_a_day = formatdate(time.time() + 86400, usegmt=True)
    for value, seconds in {"120": 120, in_a_day: 86400, "-5": 0, "nan": 0, "²": 0}.items():
        receiver.respond = lambda _, value=value: Reply(429, {"retry-after": value})
        assert post(receiver.url).retry_after_s == pytest.approx(seconds, rel=0.01)

import asyncio
import math
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest
import uvloop

from slackwater.protocol.common import http_client
from slackwater.protocol.common.http_client import ConnectFailed, ConnectionBroke, HttpClient, ReadTimedOut

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
HANG_UP = None


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return lambda test: request.param(asyncio.wait_for(test(), 60))


@asynccontextmanager
async def serving(*replies, idle_s=60, tls=None):
    """Each reply is the parts to write for one request."""
    replies, seen = list(replies), SimpleNamespace(heads=[], writers=[], ended=asyncio.Event())

    async def serve(reader, writer):
        seen.writers.append(writer)
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                seen.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for part in replies.pop(0):
                    if part is HANG_UP:
                        return
                    writer.write(part)
                    await asyncio.sleep(0)
        seen.ended.set()

    async def fetch(body=None, timeout_s=math.inf, path="/", **options):
        with closing(await seen.client.request(seen.url + path, body, timeout_s, **options)) as response:
            return response.status, await response.read()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        seen.url, seen.fetch = f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}", fetch
        with closing(HttpClient({"authorization": "Bearer a"}, connect_s=30, idle_s=idle_s)) as seen.client:
            yield seen
        for writer in seen.writers:
            writer.transport.abort()


@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        ([OK], 1),
        ([bytes([byte]) for byte in CHUNKED + b"1\r\no\r\n1\r\nk\r\n0\r\n\r\n"], 1),
        ([b"HTTP/1.1 103 Early Hints\r\n\r\n", OK], 1),
        ([b"HTTP/1.0 200 OK\r\n\r\no", b"k", HANG_UP], 2),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], 2),
        ([OK + OK], 2),
    ],
    ids=["length", "chunks", "informational", "until closed", "told to close", "one too many"],
)
def test_a_response_is_read_in_any_framing_and_only_a_sound_connection_is_used_again(run, reply, connections):
    async def test():
        async with serving(reply, reply) as server:
            assert [await server.fetch(), await server.fetch()] == [(200, b"ok")] * 2
            assert len(server.writers) == connections

    run(test)


def test_a_request_has_its_path_quoted_and_no_header_can_add_another(run):
    async def test():
        async with serving([OK]) as server:
            await server.fetch(b"{}", path="/a b?model=c%2Fd", headers={"traceparent": "e"}, keep_alive=False)
            await server.ended.wait()
            with pytest.raises(ConnectFailed):
                await server.fetch(headers={"traceparent": "e\r\npriority: 1"})
        lines = ["POST /a%20b?model=c%2Fd HTTP/1.1", f"host: {server.url.removeprefix('http://')}", "content-length: 2"]
        lines += ["authorization: Bearer a", "traceparent: e", "connection: close", "", ""]
        assert server.heads == ["\r\n".join(lines).encode()]

    run(test)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ([HANG_UP], ConnectionBroke),
        ([OK[:-1], HANG_UP], ConnectionBroke),
        ([CHUNKED, b"1\r\no\r\n", HANG_UP], ConnectionBroke),
        ([b"SSH-2.0\r\n"], ConnectionBroke),
        ([b"HTTP/1.1 200 OK\r\nlong: " + b"a" * (1 << 20)], ConnectionBroke),
        ([], ReadTimedOut),
        ([CHUNKED], ReadTimedOut),
    ],
    ids=["nothing", "short body", "no last chunk", "not HTTP", "endless header", "silent", "silent in the body"],
)
def test_a_response_that_does_not_end_is_an_error(run, reply, error):
    async def test():
        async with serving(reply) as server:
            with pytest.raises(error):
                await server.fetch(timeout_s=0.02 if error is ReadTimedOut else 30)

    run(test)


def test_only_a_get_is_sent_again_when_a_kept_connection_breaks(run):
    async def test():
        async with serving([OK], [HANG_UP], [OK], [HANG_UP]) as server:
            assert [await server.fetch(), await server.fetch()] == [(200, b"ok")] * 2
            with pytest.raises(ConnectionBroke):
                await server.fetch(b"")

    run(test)


@pytest.mark.parametrize("reply", [[CHUNKED], [OK]], ids=["unfinished", "idle"])
def test_the_server_sees_an_unfinished_or_idle_connection_close(run, reply):
    async def test():
        async with serving(reply, idle_s=0.01 if reply == [OK] else 600) as server:
            (await server.client.request(server.url, None, 30)).close()
            assert await server.ended.wait()

    run(test)


def test_a_body_that_is_not_read_stays_with_the_server(run):
    size = 16 << 20

    async def test():
        async with serving([b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size, bytes(size)]) as server:
            with closing(await server.client.request(server.url, None, 30)) as response:
                for _ in range(200):
                    await asyncio.sleep(0)
                assert server.writers[0].transport.get_write_buffer_size() > 0
                assert len(await response.read()) == size

    run(test)


def test_a_port_where_nothing_listens_is_told_from_a_broken_connection(run):
    async def test():
        with socket.socket() as deaf, pytest.raises(ConnectFailed):
            deaf.bind(("127.0.0.1", 0))
            await HttpClient({}, connect_s=30, idle_s=1).request(f"http://127.0.0.1:{deaf.getsockname()[1]}", None, 30)

    run(test)


def test_https_needs_a_trusted_certificate(run, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)

    async def test():
        async with serving([OK], [OK], tls=tls) as server:
            with pytest.raises(ConnectFailed):
                await server.fetch()
            monkeypatch.setattr(http_client, "_tls", lambda: ssl.create_default_context(cafile=certificate))
            assert [await server.fetch(), await server.fetch(b"")] == [(200, b"ok")] * 2

    run(test)

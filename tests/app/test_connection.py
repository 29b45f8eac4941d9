"""Clients that stall or never stop, on real sockets."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from slackwater.app.connection import MAX_HEADER_BYTES, MAX_PIPELINED
from slackwater.protocol.common.limits import MB
from tests.support.sites import serving

TIMEOUT_S = 0.3


@pytest.fixture(scope="module")
def server():
    stream_ended = threading.Event()

    async def endless():
        try:
            while True:
                yield b"x" * 1000
                await asyncio.sleep(0)
        finally:
            stream_ended.set()

    async def late(_):
        await asyncio.sleep(3 * TIMEOUT_S)
        return Response(b"late")

    async def silent():
        yield await asyncio.Future()

    async def echo(request):
        return Response(await request.body())

    routes = [Route("/endless", lambda _: StreamingResponse(endless())), Route("/late", late)]
    routes += [Route("/silent", lambda _: StreamingResponse(silent())), Route("/echo", echo, methods=["POST", "HEAD"])]
    with serving(Starlette(routes=routes), TIMEOUT_S) as port:
        yield port, stream_ended


def connect(server, data):
    client = socket.create_connection(("127.0.0.1", server[0]), timeout=30)
    with suppress(ConnectionError):
        client.sendall(data)
    return client


def until_closed(client):
    received = b""
    with client, suppress(ConnectionError):
        while data := client.recv(MB):
            received += data
    return received


def test_stream_that_is_not_read_is_ended(server):
    with connect(server, b"GET /endless HTTP/1.1\r\n\r\n"):
        assert server[1].wait(30)


def test_headers_are_not_held_for_a_body_that_is_late_or_absent(server):
    with connect(server, b"GET /silent HTTP/1.1\r\n\r\n") as client:
        assert client.recv(MB).startswith(b"HTTP/1.1 200")
    with connect(server, b"POST /echo HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 1\r\n\r\n") as client:
        assert client.recv(MB).startswith(b"HTTP/1.1 100")
    assert until_closed(connect(server, b"HEAD /echo HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")


def test_client_that_waits_for_a_slow_answer_is_not_stalling(server):
    assert until_closed(connect(server, b"GET /late HTTP/1.1\r\nconnection: close\r\n\r\n")).endswith(b"late")


@pytest.mark.parametrize("sent", [b"", b"GET /late HTTP/1.1\r\nhost: a"], ids=["nothing", "half of the headers"])
def test_request_that_never_arrives_is_closed(server, sent):
    assert until_closed(connect(server, sent)) == b""


def test_refused_body_that_never_ends_is_closed(server):
    client = connect(server, b"POST /none HTTP/1.1\r\ncontent-length: 9999999\r\n\r\n")
    assert client.recv(MB).startswith(b"HTTP/1.1 404")
    client.sendall(b"more")
    until_closed(client)


def test_headers_past_the_limit_get_400(server):
    answer = until_closed(connect(server, b"GET /late HTTP/1.1\r\na: " + b"a" * MAX_HEADER_BYTES))
    assert answer.startswith(b"HTTP/1.1 400")
    assert b"64 KB" in answer


def test_pipelining_past_the_limit_is_closed(server):
    assert until_closed(connect(server, b"GET /late HTTP/1.1\r\n\r\n" * (MAX_PIPELINED + 2))) == b""

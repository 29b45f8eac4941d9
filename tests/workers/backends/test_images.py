"""Fetching images, from this test's own loopback server and with a resolver that asks nobody."""

import asyncio
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import RequestError
from slackwater.core.requests import Image, Tier
from slackwater.core.settings import Settings
from slackwater.workers.backends import images
from tests.workers.backends.attached.test_backend import in_loop, until


@pytest.fixture
def fetch(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["host"].partition(":")[0])
            target = {"/moved": "/a", "/loop": "/loop", "/inward": f"http://private.test:{port}/a"}.get(self.path)
            self.send_response(302 if target else 404 if self.path == "/gone" else 200)
            self.send_header("location", target or "")
            self.end_headers()
            self.wfile.write(b"x" * (11 if self.path == "/big" else 3))

        def log_message(self, *_):
            pass

    def fetch(path, host="allowed.test", image_urls="remote"):
        guard = AddressGuard(["allowed.test"], lambda _: ["127.0.0.1"])
        fetcher = images.ImageFetcher(Settings(image_urls=image_urls), guard)
        return asyncio.run(fetcher.read(Image(f"http://{host}:{port}{path}", 0, 0), Tier.SYNC, "a"))

    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 10)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port, seen = server.server_port, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield fetch
        server.shutdown()
    assert "private.test" not in seen


def test_an_allowed_image_is_fetched_through_a_redirect(fetch):
    assert fetch("/moved") == b"xxx"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("/a", "private.test"), "public address"),
        (("/inward",), "public address"),
        (("/loop",), "redirects"),
        (("/big",), "limit"),
        (("/gone",), "HTTP 404"),
        (("/a", "allowed.test", "data"), "--image-urls"),
    ],
)
def test_any_other_fails_with_its_cause(fetch, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        fetch(*arguments)


@in_loop
async def test_one_accounts_stuck_look_ups_delay_no_other_accounts_images():
    release, asked = threading.Event(), []

    def resolver(host):
        asked.append(host)
        if host == "stuck.test":
            release.wait(60)
        raise socket.gaierror

    fetcher = images.ImageFetcher(Settings(image_urls="remote"), AddressGuard([], resolver))

    async def read(url, account):
        async with fetcher.read_all([Image(url, 0, 0)], Tier.SYNC, account) as files:
            return files

    stuck = asyncio.gather(*(read("http://stuck.test/", "a") for _ in range(100)), return_exceptions=True)
    try:
        await until(lambda: len(asked) >= 8)
        assert await asyncio.wait_for(read("data:image/png;base64,eHh4", "b"), 10) == [b"xxx"]
        with pytest.raises(RequestError, match="its host did not answer"):
            await read("http://other.test/", "b")
    finally:
        release.set()
        await stuck

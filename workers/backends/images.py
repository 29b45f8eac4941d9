"""An image's bytes: from its data URL, or from an address that the guard permits."""

import asyncio
import base64
import io
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property, partial

import httpx

from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import RequestError
from slackwater.core.requests import Image, Tier
from slackwater.core.settings import Settings
from slackwater.engine.frontend.images import decode_image
from slackwater.protocol.common.field_errors import FieldPath, field_error
from slackwater.protocol.common.images import MAX_IMAGE_BYTES, data_of, data_url, format_of, is_data_url, is_upright
from slackwater.protocol.common.limits import MB
from slackwater.workers.pinned import send_pinned
from slackwater.workers.shares import FairSemaphore, FairThreads

FETCH_S = 20.0
_REDIRECTS = 3
_THREADS = 8
_DOWNLOADS = 32
"""Images that are being fetched or held in memory, for sync and for queued work each."""
_CONNECT_S = 5.0
_ACCEPT = {"accept": "image/*"}


class ImageFetcher:
    def __init__(self, settings: Settings, guard: AddressGuard | None = None) -> None:
        self._remote = settings.image_urls == "remote"
        self._guard = guard or AddressGuard(settings.webhook_allow)
        # Sync and queued work each have a pool, so that slow DNS look-ups delay neither sync requests nor heartbeats.
        self._threads = {sync: FairThreads(_THREADS, "images") for sync in (True, False)}
        self._downloads = {sync: FairSemaphore(_DOWNLOADS) for sync in (True, False)}

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    @asynccontextmanager
    async def read_all(self, images: Sequence[Image], tier: Tier, account: str) -> AsyncIterator[list[bytes]]:
        """One request's images. Those that are fetched count against the account's share until the block ends."""
        remote = sum(not is_data_url(image.url) for image in images)
        async with self._downloads[tier is Tier.SYNC].hold(account, remote) if remote else nullcontext():
            yield [await self.read(image, tier, account) for image in images]

    async def upright_url(self, image: Image, tier: Tier, account: str) -> str:
        """A data URL for an attached server, which may ignore EXIF. An image that needs no turning keeps its bytes."""
        data, at, sync = (
            await self.read(image, tier, account),
            ("messages", image.message, "content"),
            tier is Tier.SYNC,
        )

        def url() -> str:
            if not is_upright(data, at):
                return _turned_upright(data, at, sync=sync)
            return image.url if is_data_url(image.url) else data_url(data)

        return await self._threads[sync].run(account, url)

    async def read(self, image: Image, tier: Tier, account: str) -> bytes:
        """Errors never quote the URL, which may carry a secret."""
        at, threads = ("messages", image.message, "content"), self._threads[tier is Tier.SYNC]
        if is_data_url(image.url):
            return await threads.run(account, partial(data_of, image.url, at))
        try:
            if not self._remote:
                raise _Failed("this worker was started without --image-urls remote")
            async with asyncio.timeout(FETCH_S):
                return await self._fetch(image.url, threads, account)
        except _Failed as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it took over {FETCH_S:g} s"
        except (httpx.TransportError, httpx.InvalidURL, OSError, UnicodeError):
            cause = "its host did not answer"
        raise field_error(at, f"has an image_url that could not be fetched ({cause}); send a data URL")

    async def _fetch(self, url: str, threads: FairThreads, account: str) -> bytes:
        for _ in range(1 + _REDIRECTS):
            try:
                resolve = partial(self._guard.resolve, url, trusted=False, param="image_url")
                addresses = await threads.run(account, resolve)
            except RequestError as error:
                raise _Failed(str(error).removesuffix(".")) from None
            # A transport for each hop: a pooled connection would be reused for another name on the same address.
            async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                response = await send_pinned(transport, "GET", httpx.URL(url), addresses, _ACCEPT, connect_s=_CONNECT_S)
                if not response.has_redirect_location:
                    return await _body(response)
            url = str(httpx.URL(url).join(response.headers["location"]))
        raise _Failed(f"it redirects more than {_REDIRECTS} times")


def _turned_upright(data: bytes, at: FieldPath, *, sync: bool) -> str:
    image, file = decode_image(data, sync=sync), io.BytesIO()
    image.info.clear()  # No orientation may be left, or a server that does read it would turn the image again.
    kind = "png" if format_of(data, at) == "PNG" else "jpeg"
    image.save(file, kind, compress_level=1, quality=95)  # Each format reads its own option.
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class _Failed(Exception):
    pass


async def _body(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        raise _Failed(f"HTTP {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_IMAGE_BYTES:
            raise _Failed(f"it is past the limit of {MAX_IMAGE_BYTES // MB} MB")
    return bytes(body)

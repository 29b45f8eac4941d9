"""A decode replica's calls to prefill replicas."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
import msgspec

from slackwater.core.activity import TransferOutcome
from slackwater.core.errors import Failure
from slackwater.core.requests import Request
from slackwater.core.results import Usage
from slackwater.protocol import internal, kv_transfer
from slackwater.protocol.internal import Call, FrameReader, encode_call
from slackwater.protocol.kv_transfer import BlocksCall, NixlLease
from slackwater.workers.backends.interface import PrefillReplica
from slackwater.workers.kv_transfer.nixl_agent import READ_S, NixlAgent
from slackwater.workers.kv_transfer.staging import SLOTS_PER_ACCOUNT, Slot, Staging

log = logging.getLogger(__name__)

_READ_BUFFER_BYTES = 1 << 19
_WITHOUT_NIXL_S = 300.0
_MAX_NIXL_READS = SLOTS_PER_ACCOUNT - 1  # A read from a frozen peer keeps its slot, so one slot is left for HTTP.
_REFUSALS: dict[int, TransferOutcome] = {kv_transfer.INCOMPATIBLE: "incompatible", internal.DRAINING: "refused"}


class TransferError(Exception):
    def __init__(self, outcome: TransferOutcome, cause: str) -> None:
        super().__init__(cause)
        self.outcome = outcome


class Fetched(NamedTuple):
    blocks: int
    by_nixl: bool


class Progress:
    """How far a prefill replica has got with one prompt."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.usage = Usage()
        self._content, self._frames = response.content, FrameReader()

    async def wait_for(self, tokens: int) -> None:
        """Return once that many are computed. It reads all that has arrived, so `usage` may be further on."""
        self._feed(self._content.read_nowait())
        while self.usage.prompt_tokens < tokens:
            if not (data := await self._content.readany()):
                raise TransferError("failed", "its answer ended early")
            self._feed(data)

    def _feed(self, data: bytes) -> None:
        for event in self._frames.feed(data):
            if isinstance(event, Failure):
                raise TransferError("refused", event.kind)
            self.usage = event.usage or self.usage


class PrefillClient:
    """Its calls raise `TransferError` or `aiohttp.ClientError`, and have no time limit of their own."""

    def __init__(self, staging: Staging, nixl: NixlAgent | None) -> None:
        self._staging, self._nixl = staging, nixl
        self._without_nixl_until: dict[str, float] = {}  # by URL
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Content-Type": internal.CONTENT_TYPE, kv_transfer.FORMAT_HEADER: staging.format},
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_READ_BUFFER_BYTES,
            trust_env=False,
        )

    @asynccontextmanager
    async def prefill(self, peer: PrefillReplica, call: Call[Request]) -> AsyncIterator[Progress]:
        """Leaving the block before the prompt is done closes the connection, which stops the computation."""
        async with self._post(peer, kv_transfer.PREFILL_PATH, encode_call(call)) as response:
            yield Progress(response)

    async def fetch(self, peer: PrefillReplica, account: str, hashes: tuple[bytes, ...], slot: Slot) -> Fetched | None:
        """Fill the slot with some of the leading blocks. None means that NIXL failed: try again with another slot."""
        nixl = self._nixl if self._without_nixl_until.get(peer.url, 0) < time.monotonic() else None
        if nixl and nixl.reads >= _MAX_NIXL_READS:
            nixl = None
        body = msgspec.msgpack.encode(BlocksCall(account, hashes, nixl is not None))
        async with self._post(peer, kv_transfer.BLOCKS_PATH, body) as response:
            if nixl is None or response.content_type == kv_transfer.BYTES_TYPE:
                blocks, at = self._blocks_in(response.content_length or 0, len(hashes)), 0
                async for data in response.content.iter_any():  # It raises if the body is cut short.
                    slot.memory[at : (at := at + len(data))] = data
                return Fetched(blocks, by_nixl=False)
            try:
                lease = msgspec.msgpack.decode(await response.read(), type=NixlLease)
            except msgspec.DecodeError:
                raise TransferError("failed", "its answer is not valid") from None
        blocks = self._blocks_in(lease.size, len(hashes))
        return Fetched(blocks, by_nixl=True) if await self._read(nixl, peer, lease, slot) else None

    async def close(self) -> None:
        await self._session.close()

    async def _read(self, nixl: NixlAgent, peer: PrefillReplica, lease: NixlLease, slot: Slot) -> bool:
        attempted, succeeded = nixl.reads < _MAX_NIXL_READS, False
        if attempted:
            with suppress(TimeoutError):
                succeeded = await asyncio.wait_for(slot.lend_to(nixl.read(lease, slot.memory)), READ_S)
        if attempted and not succeeded:
            log.warning("NIXL cannot read from %s, so its blocks go over HTTP for %g s.", peer.url, _WITHOUT_NIXL_S)
            self._without_nixl_until[peer.url] = time.monotonic() + _WITHOUT_NIXL_S
        async with self._post(peer, kv_transfer.RELEASE_PATH, lease.id):
            return succeeded

    def _blocks_in(self, size: int, most: int) -> int:
        blocks, rest = divmod(size, self._staging.block_bytes)
        if rest or not 0 < blocks <= most:
            raise TransferError("failed", f"it offered {size} bytes for {most} blocks")
        return blocks

    @asynccontextmanager
    async def _post(self, peer: PrefillReplica, path: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {peer.token}"}
        async with self._session.post(peer.url + path, data=body, headers=headers, allow_redirects=False) as response:
            if response.status != 200:
                raise TransferError(_REFUSALS.get(response.status, "failed"), f"status {response.status} from {path}")
            yield response

"""A worker's end of the socket to its engine process, whatever kind of model that runs."""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from slackwater.core.errors import Failure, Kind, RequestError, StartupError
from slackwater.core.models import BLOCK_TOKENS, Controls, ModelInfo
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import Settings
from slackwater.engine.messages import Abort, EngineOutput, EngineStats, Loaded, Unframer, frame
from slackwater.engine.shared_state import SharedDeviceState
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.workers.backends.interface import BackendStatus

log = logging.getLogger(__name__)

T = TypeVar("T")

_INLINE_CHARACTERS = 2000  # a shorter prompt is tokenized sooner than a thread could be woken for it
_LOOKS = 60  # for progress, in each `hang_s`
_DIED = Failure(Kind.ENGINE_DIED, "The engine stopped while answering: try again.")
_NO_MEMORY = Failure(Kind.NO_CAPACITY, f"The device is out of memory; try again, {OR_QUEUE_IT}.")
WRONG_TASK = Failure(
    Kind.INVALID_REQUEST, "The model of this name now does another task; send a request that suits it."
)


class Connection(asyncio.Protocol):
    """Routes the engine's tokens to whoever reads each sequence."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.lost = asyncio.Event()
        self.readers: dict[int, tuple[Tier, asyncio.Queue[Any]]] = {}
        """Of the sequences that the engine has yet to finish."""
        self.tally = EngineStats()
        self._unframer = Unframer()

    @classmethod
    async def open(
        cls, sock: socket.socket, load: object, meanwhile: Callable[[], T]
    ) -> tuple["Connection", Loaded, T]:
        """Have the engine load its model, while `meanwhile` runs here."""
        transport, connection = await asyncio.get_running_loop().create_unix_connection(cls, sock=sock)
        connection.transport = transport
        connection.send(load)
        made = await asyncio.to_thread(meanwhile)
        if isinstance(loaded := await connection.loaded, StartupError):
            raise loaded
        return connection, loaded, made

    def start(self, tier: Tier, *work: Any) -> asyncio.Queue[Any]:
        """Send sequences or jobs. Their news, or a `Failure`, comes on the queue."""
        if self.lost.is_set():
            raise RequestError.of(_DIED)
        reader: asyncio.Queue[Any] = asyncio.Queue()
        self.readers.update({each.id: (tier, reader) for each in work})
        self.send(*work)
        return reader

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if not isinstance(message, EngineOutput):
                self.loaded.set_result(message)
                continue
            self.tally = message.tally
            for token in message.tokens:
                self._pass_on(token.sequence_id, token, last=token.finish_reason is not None)
            for sequence_id in message.refused:
                self._pass_on(sequence_id, _NO_MEMORY, last=True)
            for sequence_id, ending in message.ended:
                self._pass_on(sequence_id, ending, last=True)

    def _pass_on(self, sequence_id: int, news: object, *, last: bool) -> None:
        if sequence_id in self.readers:
            _, reader = self.readers.pop(sequence_id) if last else self.readers[sequence_id]
            reader.put_nowait(news)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        if not self.loaded.done():
            self.loaded.set_result(StartupError("The engine stopped while loading the model: check free memory."))
        for sequence_id in list(self.readers):
            self._pass_on(sequence_id, _DIED, last=True)

    def abort(self, sequence_id: int) -> None:
        if self.readers.pop(sequence_id, None):
            self.send(Abort(sequence_id))

    def send(self, *commands: object) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join(map(frame, commands)))


class EngineBackend:
    def __init__(self, connection: Connection, model: ModelInfo, loaded: Loaded, settings: Settings) -> None:
        self.model = model
        self.device = loaded.device
        self.slots = settings.slots
        self.kv_tokens = loaded.kv_tokens
        self._connection = connection
        self._board = SharedDeviceState(settings.data_dir / "devices", loaded.device, loaded.seat)
        # One thread of their own, so that a sync prompt never waits behind a claim's worth of queued ones.
        self._queued_thread = ThreadPoolExecutor(1, "tokenize-queued")
        self._ids = itertools.count()
        self._controls = Controls()
        self._stuck = False
        self._usage = Usage()
        self._watching = asyncio.create_task(self._watch(settings.hang_s))

    def generate(self, request: Request, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        raise NotImplementedError

    async def _tokenized(self, work: Callable[[], T], tier: Tier, characters: int) -> T:
        if tier is Tier.SYNC and characters < _INLINE_CHARACTERS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(
            None if tier is Tier.SYNC else self._queued_thread, work
        )

    def apply_controls(self, controls: Controls) -> None:
        if controls != self._controls:
            self._controls = controls
            self._connection.send(controls)

    def status(self) -> BackendStatus:
        tally = self._connection.tally
        return BackendStatus(
            healthy=not self._connection.lost.is_set(),
            busy_s=self._board.busy_s,
            queued_tokens=tally.batch_tokens,
            flex_tokens=tally.flex_tokens,
            stuck=self._stuck,
            sync_s=tally.sync_s,
            queued_s=tally.queued_s,
            kv_tokens=self.kv_tokens or None,
            kv_in_use=tally.blocks_in_use * BLOCK_TOKENS,
            usage=self._usage,
        )

    async def _watch(self, hang_s: float) -> None:
        """Give the engine up once it has had work to run for `hang_s` and has not finished one operation of it.

        This counts looks, not time, so a machine that slept is not taken for an engine that hung.
        """
        busy_s, looks = self._board.own_busy_s, 0
        while looks < _LOOKS:
            await asyncio.sleep(hang_s / _LOOKS)
            before, busy_s = busy_s, self._board.own_busy_s
            tiers = {tier for tier, _ in self._connection.readers.values()}
            queue_may_run = not (self._controls.paused or self._board.others_have_sync)
            self._stuck = busy_s == before and (Tier.SYNC in tiers or (bool(tiers) and queue_may_run))
            looks = looks + self._stuck if busy_s == before else 0
        log.error("The engine of %s has made no progress for %g s, and is given up.", self.model.name, hang_s)
        self._connection.transport.abort()

    async def died(self) -> None:
        await self._connection.lost.wait()

    async def close(self) -> None:
        self._watching.cancel()
        self._queued_thread.shutdown(wait=False, cancel_futures=True)
        self._connection.transport.abort()
        await self.died()

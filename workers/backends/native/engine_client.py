"""A worker's end of the socket to its engine process, whatever kind of model that runs."""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from slackwater.core.errors import Failure, Kind, RequestError, StartupError
from slackwater.core.models import BLOCK_TOKENS, Controls, ModelInfo
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from slackwater.engine.framing import FrameDecoder, frame
from slackwater.engine.inputs import Abort, GenerationRequest, PoolingRequest
from slackwater.engine.messages import Aborted, EngineReady, LiveWork, PrefillProgress, TransferCommand, TransferReply
from slackwater.engine.outputs import EngineOutput, EngineStats
from slackwater.engine.shared_state import SharedDeviceState
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.workers.backends.interface import BackendStatus
from slackwater.workers.shares import FairThreads

log = logging.getLogger(__name__)

T = TypeVar("T")

_INLINE_CHARACTERS = 2000  # a shorter prompt is tokenized sooner than a thread could be woken for it
_SYNC_THREADS = 4
_CHECKS = 60  # how many times the watchdog looks for progress in each `hang_s`
_DIED = Failure(Kind.ENGINE_DIED, "The engine stopped while answering: try again.")
_NO_MEMORY = Failure(Kind.NO_CAPACITY, f"The device is out of memory; try again, {OR_QUEUE_IT}.")
WRONG_TASK = Failure(
    Kind.INVALID_REQUEST, "The model of this name now does another task; send a request that suits it."
)


class EngineClient(asyncio.Protocol):
    """Sends requests to the engine, and routes its outputs to the reader of each."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.lost = asyncio.Event()
        self.readers: dict[int, tuple[Tier, asyncio.Queue[Any]]] = {}
        """The tier and the output queue of each request that the engine has yet to finish, by id."""
        self.stats = EngineStats()
        self.live_work = False
        self._decoder = FrameDecoder()
        self._replies: dict[int, asyncio.Future[TransferReply]] = {}

    @classmethod
    async def open(
        cls, sock: socket.socket, config: object, meanwhile: Callable[[], T]
    ) -> tuple["EngineClient", EngineReady, T]:
        """Have the engine load its model, while `meanwhile` runs here."""
        transport, client = await asyncio.get_running_loop().create_unix_connection(cls, sock=sock)
        client.transport = transport
        client.send(config)
        made = await asyncio.to_thread(meanwhile)
        if isinstance(ready := await client.ready, StartupError):
            raise ready
        return client, ready, made

    def start(
        self, tier: Tier, *requests: GenerationRequest | PoolingRequest, reader: asyncio.Queue[Any] | None = None
    ) -> asyncio.Queue[Any]:
        """Send requests to the engine. Their outputs, or a `Failure`, arrive on the queue that is given or returned."""
        if self.lost.is_set():
            raise RequestError.of(_DIED)
        reader = reader or asyncio.Queue()
        self.readers.update({each.id: (tier, reader) for each in requests})
        self.send(*requests)
        return reader

    def ask(self, reply_id: int, command: TransferCommand) -> asyncio.Future[TransferReply]:
        """If the engine dies, the reply has no blocks."""
        self._replies[reply_id] = reply = asyncio.get_running_loop().create_future()
        self.send(command)
        if self.lost.is_set():
            self._resolve(TransferReply(reply_id, None))
        return reply

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if isinstance(message, EngineOutput):
                self._route(message)
            elif isinstance(message, LiveWork):
                self.live_work = message.running
            elif isinstance(message, PrefillProgress):
                self._deliver(message.request_id, message, last=False)
            elif isinstance(message, Aborted):
                self._deliver(message.request_id, message, last=True)
            elif isinstance(message, TransferReply):
                self._resolve(message)
            else:
                self.ready.set_result(message)

    def _route(self, output: EngineOutput) -> None:
        self.stats = output.stats
        for token in output.tokens:
            self._deliver(token.request_id, token, last=token.finish_reason is not None)
        for request_id in output.refused:
            self._deliver(request_id, _NO_MEMORY, last=True)
        for request_id, ending in output.ended:
            self._deliver(request_id, ending, last=True)

    def _resolve(self, reply: TransferReply) -> None:
        if not (waiting := self._replies.pop(reply.id)).cancelled():
            waiting.set_result(reply)

    def _deliver(self, request_id: int, output: object, *, last: bool) -> None:
        if request_id in self.readers:
            _, reader = self.readers.pop(request_id) if last else self.readers[request_id]
            reader.put_nowait(output)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        if not self.ready.done():
            self.ready.set_result(StartupError("The engine stopped while loading the model: check free memory."))
        for request_id in list(self.readers):
            self._deliver(request_id, _DIED, last=True)
        for reply_id in list(self._replies):
            self._resolve(TransferReply(reply_id, None))

    def abort(self, request_id: int, *, report: bool = False) -> None:
        """With `report`, the request's outputs go on arriving, up to `Aborted` or to the one that ended it first."""
        if self.readers.get(request_id) if report else self.readers.pop(request_id, None):
            self.send(Abort(request_id, report))

    def send(self, *commands: object) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join(map(frame, commands)))


class EngineBackend:
    def __init__(self, engine: EngineClient, model: ModelInfo, ready: EngineReady, settings: Settings) -> None:
        self.model = model
        self.device = ready.device
        self.slots = ready.slots or settings.slots or DEFAULT_SLOTS
        self.kv_tokens = ready.kv_tokens
        self._ranks = ready.ranks
        self._engine = engine
        self._shared_state = SharedDeviceState(settings.data_dir / "devices", ready.device, ready.engine_index)
        # Queued prompts are tokenized in threads of their own, so that a sync prompt never waits behind them.
        self._sync_threads = FairThreads(_SYNC_THREADS, "tokenize-sync")
        self._queued_threads = FairThreads(1, "tokenize-queued")
        self._ids = itertools.count()
        self._controls = Controls()
        self._stuck = False
        self._usage = Usage()
        self._watching = asyncio.create_task(self._watch(settings.hang_s))

    def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        raise NotImplementedError

    async def _tokenized(self, work: Callable[[], T], tier: Tier, account: str, characters: int) -> T:
        if tier is Tier.SYNC and characters < _INLINE_CHARACTERS:
            return work()
        return await (self._sync_threads if tier is Tier.SYNC else self._queued_threads).run(account, work)

    def apply_controls(self, controls: Controls) -> None:
        if controls != self._controls:
            self._controls = controls
            self._engine.send(controls)

    def status(self) -> BackendStatus:
        stats = self._engine.stats
        return BackendStatus(
            healthy=not self._engine.lost.is_set(),
            busy_s=self._shared_state.busy_s,
            queued_tokens=stats.batch_tokens,
            flex_tokens=stats.flex_tokens,
            recomputed_tokens=stats.recomputed_tokens,
            stuck=self._stuck,
            sync_s=stats.sync_s,
            queued_s=stats.queued_s,
            kv_tokens=self.kv_tokens or None,
            kv_in_use=stats.blocks_in_use * BLOCK_TOKENS,
            usage=self._usage,
            live_work=self._engine.live_work,
            ranks=self._ranks,
            target_estimates=stats.target_estimates,
        )

    async def _watch(self, hang_s: float) -> None:
        """Give the engine up once it has had work to run for `hang_s` and has not finished one segment of it.

        This counts checks, not time, so a machine that slept is not taken for an engine that hung.
        """
        busy_s, checks = self._shared_state.own_busy_s, 0
        while checks < _CHECKS:
            await asyncio.sleep(hang_s / _CHECKS)
            before, busy_s = busy_s, self._shared_state.own_busy_s
            tiers = {tier for tier, _ in self._engine.readers.values()}
            queue_may_run = not (self._controls.paused or self._shared_state.others_have_sync)
            self._stuck = busy_s == before and (Tier.SYNC in tiers or (bool(tiers) and queue_may_run))
            checks = checks + self._stuck if busy_s == before else 0
        log.error("The engine of %s has made no progress for %g s, and is given up.", self.model.name, hang_s)
        self._engine.transport.abort()

    async def died(self) -> None:
        await self._engine.lost.wait()

    async def close(self) -> None:
        self._watching.cancel()
        self._sync_threads.close()
        self._queued_threads.close()
        self._engine.transport.abort()
        await self.died()

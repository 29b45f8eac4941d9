"""The backend for Slackwater's own engine: text to token ids, over a socket to the engine process, and back."""

import asyncio
import itertools
import logging
import secrets
import socket
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slackwater.core.errors import Failure, Kind, RequestError, StartupError
from slackwater.core.models import BLOCK_TOKENS, Controls, ModelInfo
from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.results import Delta, TokenLogprob, Usage
from slackwater.core.settings import Settings
from slackwater.engine.board import Board
from slackwater.engine.checkpoint import Checkpoint
from slackwater.engine.messages import Abort, Command, Load, Loaded, Report, Tally, Token, Unframer, frame
from slackwater.engine.sampling import Sample
from slackwater.engine.sequence import Sequence
from slackwater.engine.text import Detokenizer, Tokenizer
from slackwater.protocol.errors import OR_QUEUE_IT
from slackwater.workers.backend import BackendStatus

log = logging.getLogger(__name__)

_INLINE_CHARACTERS = 2000  # a shorter prompt is tokenized sooner than a thread could be woken for it
_LOOKS = 60  # for progress, in each `hang_s`
_DIED = Failure(Kind.ENGINE_DIED, "The engine stopped while answering: try again.")
_NO_MEMORY = Failure(Kind.NO_CAPACITY, f"The device is out of memory; try again, {OR_QUEUE_IT}.")


class _Connection(asyncio.Protocol):
    """Routes the engine's tokens to whoever reads each sequence."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.lost = asyncio.Event()
        self.readers: dict[int, tuple[Tier, asyncio.Queue[Token | Failure]]] = {}
        """Of the sequences that the engine has yet to finish."""
        self.tally = Tally()
        self._unframer = Unframer()

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if not isinstance(message, Report):
                self.loaded.set_result(message)
                continue
            self.tally = message.tally
            for token in message.tokens:
                self._pass_on(token.sequence_id, token, last=token.finish_reason is not None)
            for sequence_id in message.refused:
                self._pass_on(sequence_id, _NO_MEMORY, last=True)

    def _pass_on(self, sequence_id: int, news: Token | Failure, *, last: bool) -> None:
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

    def send(self, *commands: Command | Load) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join(map(frame, commands)))


class NativeBackend:
    def __init__(
        self, connection: _Connection, tokenizer: Tokenizer, load: Load, loaded: Loaded, hang_s: float
    ) -> None:
        self.model = ModelInfo(load.checkpoint.name, loaded.context_length)
        self.device = loaded.device
        self.slots = load.slots
        self.kv_tokens = loaded.kv_tokens
        self._connection = connection
        self._tokenizer = tokenizer
        self._board = Board(load.board_dir, loaded.device, loaded.seat)
        # One thread of their own, so that a sync prompt never waits behind a claim's worth of queued ones.
        self._queued_thread = ThreadPoolExecutor(1, "tokenize-queued")
        self._ids = itertools.count()
        self._controls = Controls()
        self._stuck = False
        self._usage = Usage()
        self._watching = asyncio.create_task(self._watch(hang_s))

    @classmethod
    async def connect(
        cls, sock: socket.socket, checkpoint: Checkpoint, settings: Settings, memory_share: float = 1.0
    ) -> "NativeBackend":
        transport, connection = await asyncio.get_running_loop().create_unix_connection(_Connection, sock=sock)
        connection.transport = transport
        load = Load(
            checkpoint,
            settings.data_dir / "devices",
            settings.device,
            settings.threads,
            settings.kv_cache_mb,
            settings.context_length,
            settings.slots,
            memory_share,
            settings.gpu_kernels,
        )
        connection.send(load)
        tokenizer = await asyncio.to_thread(Tokenizer, checkpoint)
        loaded = await connection.loaded
        if isinstance(loaded, StartupError):
            raise loaded
        return cls(connection, tokenizer, load, loaded, settings.hang_s)

    async def generate(self, request: GenerateRequest, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        sequences = self._sequences(request, await self._prompt(request, tier), tier, account)
        first_id, prompt = sequences[0].id, sequences[0].tokens
        continues = prompt if request.messages is None else []
        unfinished = {s.id: Detokenizer(self._tokenizer, request.sampling.stop, continues) for s in sequences}
        if self._connection.lost.is_set():
            raise RequestError.of(_DIED)
        reader: asyncio.Queue[Token | Failure] = asyncio.Queue()
        self._connection.readers.update(dict.fromkeys(unfinished, (tier, reader)))
        self._connection.send(*sequences)
        cached_tokens = completion_tokens = 0
        try:
            while unfinished:
                if isinstance(token := await reader.get(), Failure):
                    raise RequestError.of(token)
                sequence_id, sample, finish_reason, cached = token
                if (detokenizer := unfinished.get(sequence_id)) is None:
                    continue  # made after its stop string, before the abort reached the engine
                completion_tokens += 1
                cached_tokens = cached if sequence_id == first_id else cached_tokens
                shown = None if finish_reason == "stop" else sample.token_id
                text = detokenizer.push(shown, last=finish_reason is not None)
                if detokenizer.stopped:
                    self._connection.abort(sequence_id)
                    finish_reason = "stop"
                if finish_reason:
                    del unfinished[sequence_id]
                logprobs = self._logprobs(sample) if shown is not None else ()
                usage = None if unfinished else Usage(len(prompt), cached_tokens, completion_tokens)
                if usage:
                    self._usage += usage
                if text or logprobs or finish_reason:
                    yield Delta(sequence_id - first_id, text, logprobs, finish_reason, usage)
        finally:
            for sequence_id in unfinished:
                self._connection.abort(sequence_id)

    async def _prompt(self, request: GenerateRequest, tier: Tier) -> list[int]:
        if tier is Tier.SYNC and request.characters + 20 * len(request.messages or ()) < _INLINE_CHARACTERS:
            return self._tokenizer.prompt(request, self.model.context_length)
        threads = None if tier is Tier.SYNC else self._queued_thread
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(threads, self._tokenizer.prompt, request, self.model.context_length)

    def _sequences(self, request: GenerateRequest, prompt: list[int], tier: Tier, account: str) -> list[Sequence]:
        sampling, context_length = request.sampling, self.model.context_length
        max_length = min(context_length, len(prompt) + (sampling.max_tokens or context_length))
        stop_ids = frozenset() if sampling.ignore_eos else self._tokenizer.eos_token_ids
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        return [
            Sequence(next(self._ids), tier, account.encode(), prompt, max_length, stop_ids, sampling, seed + (n << 65))
            for n in range(sampling.n)
        ]

    def _logprobs(self, sample: Sample) -> tuple[TokenLogprob, ...]:
        if sample.logprob is None:
            return ()
        text = self._tokenizer.token_text
        return (TokenLogprob(text(sample.token_id), sample.logprob, tuple((text(i), p) for i, p in sample.top)),)

    def steer(self, controls: Controls) -> None:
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
            kv_tokens=self.kv_tokens,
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

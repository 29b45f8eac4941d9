"""The backend for Slackwater's own engine: text to token ids, over a socket to the engine process, and back."""

import secrets
import socket
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import NamedTuple

from slackwater.core.errors import Failure, RequestError
from slackwater.core.requests import GenerateRequest, Request, Tier
from slackwater.core.results import Delta, TokenLogprob, Usage
from slackwater.core.settings import Settings
from slackwater.engine.execution.sampler import Sample
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tokenizer import Detokenizer, Prompt, Tokenizer
from slackwater.engine.messages import Load, Loaded, Token
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.scheduling.sequence import ImageInput, Sequence
from slackwater.protocol.common.images import size_of
from slackwater.workers.backends.images import ImageFetcher
from slackwater.workers.backends.native.engine_client import WRONG_TASK, Connection, EngineBackend


class _Choice(NamedTuple):
    detokenizer: Detokenizer
    reader: OutputParser | None


class NativeBackend(EngineBackend):
    def __init__(
        self, connection: Connection, tokenizer: Tokenizer, checkpoint: Checkpoint, loaded: Loaded, settings: Settings
    ) -> None:
        super().__init__(connection, replace(checkpoint.info, context_length=loaded.context_length), loaded, settings)
        self._tokenizer = tokenizer
        self._images = ImageFetcher(settings)

    @classmethod
    async def connect(
        cls, sock: socket.socket, checkpoint: Checkpoint, settings: Settings, memory_share: float = 1.0
    ) -> "NativeBackend":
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
        connection, loaded, tokenizer = await Connection.open(sock, load, lambda: Tokenizer(checkpoint))
        return cls(connection, tokenizer, checkpoint, loaded, settings)

    async def generate(self, request: Request, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        if not isinstance(request, GenerateRequest):
            raise RequestError.of(WRONG_TASK)
        prompt = await self._prompt(request, tier)
        sequences = self._sequences(request, prompt, tier, account)
        first_id, structured = sequences[0].id, request.schema is not None
        unfinished = {sequence.id: self._choice(request, prompt) for sequence in sequences}
        news = self._connection.start(tier, *sequences)
        cached_tokens = completion_tokens = 0
        try:
            while unfinished:
                token: Token | Failure = await news.get()
                if isinstance(token, Failure):
                    raise RequestError.of(token)
                sequence_id, sample, finish_reason, cached = token
                if (choice := unfinished.get(sequence_id)) is None:
                    continue  # made after its end was found here, before the abort reached the engine
                completion_tokens += 1
                cached_tokens = cached if sequence_id == first_id else cached_tokens
                shown = None if finish_reason == "stop" else sample.token_id
                text = choice.detokenizer.push(shown, last=finish_reason is not None)
                if choice.detokenizer.stopped:
                    finish_reason = "stop"
                delta = Delta(
                    sequence_id - first_id, text, self._logprobs(sample) if shown is not None else (), finish_reason
                )
                if choice.reader:
                    delta = choice.reader.read(delta)
                if delta.finish_reason:
                    self._connection.abort(sequence_id)
                    del unfinished[sequence_id]
                    usage = None if unfinished else Usage(len(prompt.token_ids), cached_tokens, completion_tokens)
                    self._usage += usage or Usage()
                    yield replace(delta, usage=usage, structured=structured)
                elif delta.text or delta.logprobs or delta.reasoning or delta.calls:
                    yield delta
        finally:
            for sequence_id in unfinished:
                self._connection.abort(sequence_id)

    async def _prompt(self, request: GenerateRequest, tier: Tier) -> Prompt:
        files = [await self._images.read(image, tier) for image in request.images]

        def prepare() -> Prompt:
            pictures = [
                ImageInput(data, size_of(data, ("messages", image.message, "content")), image.low_detail)
                for image, data in zip(request.images, files, strict=True)
            ]
            return self._tokenizer.prepare(request, self.model.context_length, pictures)

        extras = 1 << 20 if files or request.tools or request.schema else 20 * len(request.messages or ())
        return await self._tokenized(prepare, tier, request.characters + extras)

    def _choice(self, request: GenerateRequest, prompt: Prompt) -> _Choice:
        """A stop string would cut what a grammar is there to keep whole."""
        reader = self._tokenizer.chat.reader(request, prompt.thinking) if request.messages else None
        stop, continues = () if prompt.grammar else request.sampling.stop, [] if request.messages else prompt.token_ids
        return _Choice(Detokenizer(self._tokenizer, stop, continues, markers=reader is not None), reader)

    def _sequences(self, request: GenerateRequest, prompt: Prompt, tier: Tier, account: str) -> list[Sequence]:
        sampling, context_length = request.sampling, self.model.context_length
        max_length = min(context_length, len(prompt.token_ids) + (sampling.max_tokens or context_length))
        stop_ids = frozenset() if sampling.ignore_eos and not prompt.grammar else self._tokenizer.eos_token_ids
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        shared = tier, account.encode(), prompt.token_ids, max_length, stop_ids, sampling
        return [
            Sequence(
                next(self._ids),
                *shared,
                seed + (n << 65),
                grammar=prompt.grammar,
                pictures=prompt.pictures,
                tiles=prompt.tiles,
            )
            for n in range(sampling.n)
        ]

    def _logprobs(self, sample: Sample) -> tuple[TokenLogprob, ...]:
        if sample.logprob is None:
            return ()
        text = self._tokenizer.token_text
        return (TokenLogprob(text(sample.token_id), sample.logprob, tuple((text(i), p) for i, p in sample.top)),)

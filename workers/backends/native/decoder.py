"""The backend for a decoder on Slackwater's own engine: it tokenizes, calls the engine process, and detokenizes."""

import asyncio
import secrets
import socket
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from slackwater.core.errors import Failure, RequestError
from slackwater.core.requests import GenerateRequest, Request, Tier
from slackwater.core.results import Delta, TokenLogprob, Usage
from slackwater.core.settings import Settings
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.frontend.detokenizer import Detokenizer
from slackwater.engine.frontend.output_parser import OutputParser
from slackwater.engine.frontend.tokenizer import Prompt, Tokenizer
from slackwater.engine.frontend.tool_formats import is_structured
from slackwater.engine.inputs import GenerationRequest, ImageInput
from slackwater.engine.messages import Aborted, EngineReady, StagingLayout
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.outputs import DecoderOutput, PromptLogprobs, TokenOutput
from slackwater.protocol.common.generation import check_echo_size, unsupported_error
from slackwater.protocol.common.images import size_of
from slackwater.workers.backends.images import ImageFetcher
from slackwater.workers.backends.interface import BackendStatus, BlockSource, PrefillReplica
from slackwater.workers.backends.native.engine_client import WRONG_TASK, EngineBackend, EngineClient
from slackwater.workers.backends.native.image_files import ImageFiles, clean_folder
from slackwater.workers.backends.native.logprobs import Echo, token_logprob
from slackwater.workers.backends.partial_usage import PartialUsage
from slackwater.workers.kv_transfer.exporter import Exporter
from slackwater.workers.kv_transfer.importer import Imported, Importer
from slackwater.workers.kv_transfer.nixl_agent import NixlAgent
from slackwater.workers.kv_transfer.staging import Staging


class _Choice(NamedTuple):
    detokenizer: Detokenizer
    parser: OutputParser | None


@dataclass(slots=True)
class _TokenCount:
    """The usage of one request so far. Its choices share the prompt, so that is counted once."""

    prompt_length: int
    first_id: int
    imported: Imported
    generates: bool
    """False for `max_tokens` 0. The engine ends every request with a token, and that one is dropped."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add(self, token: TokenOutput) -> None:
        self.prompt_tokens = self.prompt_length
        self.completion_tokens += self.generates
        if token.request_id == self.first_id:
            self.cached_tokens = token.cached_tokens

    @property
    def usage(self) -> Usage:
        if not self.prompt_tokens and self.imported.spans:  # Only the prefill replica has worked on it.
            tokens = self.imported.spans[-1].stop
            return Usage(tokens, self.imported.cached_tokens(tokens))
        return Usage(self.prompt_tokens, self.imported.cached_tokens(self.cached_tokens), self.completion_tokens)

    async def after_abort(self, outputs: asyncio.Queue[DecoderOutput | Aborted | Failure], ids: Iterable[int]) -> Usage:
        """Add what the engine made for the choices `ids` before it got their abort."""
        unfinished = set(ids)
        while unfinished and not isinstance(output := await outputs.get(), Failure):
            if isinstance(output, PromptLogprobs):
                continue
            if isinstance(output, Aborted):
                self.prompt_tokens = max(self.prompt_tokens, output.prompt_tokens)
                if output.request_id == self.first_id:
                    self.cached_tokens = output.cached_tokens
            elif output.request_id in unfinished:
                self.add(output)
            if isinstance(output, Aborted) or output.finish_reason:
                unfinished.discard(output.request_id)
        return self.usage


class NativeBackend(EngineBackend):
    def __init__(
        self, engine: EngineClient, tokenizer: Tokenizer, checkpoint: Checkpoint, ready: EngineReady, settings: Settings
    ) -> None:
        super().__init__(engine, replace(checkpoint.info, context_length=ready.context_length), ready, settings)
        self._tokenizer = tokenizer
        self._images = ImageFetcher(settings)
        device_name = ready.device.uuid or ready.device.kind
        self._image_dir = clean_folder(settings.data_dir / "devices", device_name, ready.engine_index)
        self._role = settings.role
        self._importer: Importer | None = None
        self.exporter: BlockSource | None = None

    @classmethod
    async def connect(
        cls,
        sock: socket.socket,
        checkpoint: Checkpoint,
        settings: Settings,
        memory_share: float = 1.0,
        parallel: ParallelConfig | None = None,
    ) -> "NativeBackend":
        config = EngineConfig.of(checkpoint, settings, memory_share, parallel)
        engine, ready, tokenizer = await EngineClient.open(sock, config, lambda: Tokenizer(checkpoint))
        backend = cls(engine, tokenizer, checkpoint, ready, settings)
        if ready.staging:
            await backend._start_transfers(ready.staging, checkpoint, settings)
        return backend

    async def _start_transfers(self, layout: StagingLayout, checkpoint: Checkpoint, settings: Settings) -> None:
        staging = Staging(layout, await asyncio.to_thread(checkpoint.digest))
        shared = self._engine, self._ids, staging, await asyncio.to_thread(NixlAgent.open, staging.memory)
        if settings.role == "decode":
            self._importer = Importer(*shared, settings)
        else:
            self.exporter = Exporter(*shared, checkpoint.vocab_size, self.model.context_length)

    def status(self) -> BackendStatus:
        status = super().status()
        if self._role == "both":
            return status
        return replace(status, role=self._role, transfers=self._importer.transfers if self._importer else None)

    async def close(self) -> None:
        await super().close()
        if self._importer:
            await self._importer.close()

    async def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False, prefill: PrefillReplica | None = None
    ) -> AsyncGenerator[Delta, None]:
        if not isinstance(request, GenerateRequest):
            raise RequestError.of(WRONG_TASK)
        if (forwarded := request.forwarded) and (forwarded.unsupported or forwarded.adapter):
            raise unsupported_error(forwarded.unsupported or "lora")  # It was queued while the model was attached.
        prompt, images = await self._prompt(request, tier, account)
        choices = self._engine_requests(request, prompt, tier, account)
        for each in choices:
            each.images, each.alone = images.files if images else (), alone
        echo = await self._echo(request, prompt, tier, account) if request.echo else None
        is_scored, imported = choices[0].prompt_logprobs is not None, Imported()
        # A prefill replica sends keys and values, and a prompt's log probabilities need its logits.
        if prefill and self._importer and tier is Tier.SYNC and not images and not is_scored:
            imported = await self._importer.import_prompt(prefill, prompt.token_ids, account)
        # The first choice scores the prompt for all. The others then find it in the prefix cache.
        choices, later = (choices[:1], choices[1:]) if is_scored else (choices, [])
        first_id, unfinished = choices[0].id, {each.id: self._choice(request, prompt) for each in choices}
        outputs = self._engine.start(tier, *choices)
        count = _TokenCount(len(prompt.token_ids), first_id, imported, request.sampling.max_tokens != 0)
        report = PartialUsage.provide(lambda: count.after_abort(outputs, unfinished))
        try:
            while unfinished:
                output: DecoderOutput | Failure = await outputs.get()
                if isinstance(output, Failure):
                    raise RequestError.of(output)
                if (choice := unfinished.get(output.request_id)) is None:
                    continue  # The choice has ended here, and the engine made this token before it got the abort.
                deltas = echo.before(output) if echo else []
                if isinstance(output, TokenOutput):
                    count.add(output)
                    deltas += self._deltas(request, choice, output, output.request_id - first_id)
                    if deltas and deltas[-1].finish_reason:
                        self._engine.abort(output.request_id)
                        del unfinished[output.request_id]
                    if later:
                        self._engine.start(tier, *later, reader=outputs)
                        unfinished.update({each.id: self._choice(request, prompt) for each in later})
                        later = []
                    if not unfinished:
                        self._usage += count.usage
                        deltas[-1] = replace(deltas[-1], usage=count.usage)
                for delta in deltas:
                    yield delta
        finally:
            for request_id in unfinished:
                self._engine.abort(request_id, report=report)
            if images:
                asyncio.get_running_loop().run_in_executor(None, images.close)

    async def count_tokens(self, request: GenerateRequest, account: str) -> int:
        def count() -> int:
            return self._tokenizer.count(request, self.model.context_length, _image_inputs(request, files))

        async with self._images.read_all(request.images, Tier.SYNC, account) as files:
            return await self._tokenized(count, Tier.SYNC, account, request.characters + (1 << 20))

    async def _prompt(self, request: GenerateRequest, tier: Tier, account: str) -> tuple[Prompt, ImageFiles | None]:
        def prepare() -> tuple[Prompt, ImageFiles | None]:
            images = _image_inputs(request, files)
            prompt = self._tokenizer.prepare(request, self.model.context_length, images)
            return prompt, ImageFiles(self._image_dir, images) if images else None

        async with self._images.read_all(request.images, tier, account) as files:
            extras = 1 << 20 if files or request.tools or request.schema else 20 * len(request.messages or ())
            return await self._tokenized(prepare, tier, account, request.characters + extras)

    async def _echo(self, request: GenerateRequest, prompt: Prompt, tier: Tier, account: str) -> Echo:
        check_echo_size(length := len(prompt.token_ids), request.sampling)
        return await self._tokenized(lambda: Echo(self._tokenizer, request, prompt.token_ids), tier, account, length)

    def _choice(self, request: GenerateRequest, prompt: Prompt) -> _Choice:
        """In a structured answer, stop strings are ignored: they would cut the output that the grammar keeps valid."""
        parser = self._tokenizer.chat_template.output_parser(request, prompt.thinking) if request.messages else None
        stop = () if is_structured(request) else request.sampling.stop
        continues = [] if request.messages and not request.continue_final_message else prompt.token_ids
        markers, min_tokens = parser is not None, request.sampling.min_tokens
        return _Choice(Detokenizer(self._tokenizer, stop, continues, markers=markers, min_tokens=min_tokens), parser)

    def _engine_requests(
        self, request: GenerateRequest, prompt: Prompt, tier: Tier, account: str
    ) -> list[GenerationRequest]:
        """Only the model's own end of text stops a structured answer, since any other token may be part of it."""
        sampling, context_length = request.sampling, self.model.context_length
        max_tokens = context_length if sampling.max_tokens is None else max(sampling.max_tokens, 1)
        max_length = min(context_length, len(prompt.token_ids) + max_tokens)
        stop_ids = frozenset() if sampling.ignore_eos and not prompt.grammar else self._tokenizer.eos_token_ids
        stop_ids = stop_ids.union(() if is_structured(request) else sampling.stop_token_ids)
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        shared = tier, account.encode(), prompt.token_ids, max_length, stop_ids, sampling
        return [
            GenerationRequest(
                next(self._ids),
                *shared,
                seed + (n << 65),
                grammar=prompt.grammar,
                tiles=prompt.tiles,
                prompt_logprobs=sampling.logprobs if request.echo and n == 0 else None,
            )
            for n in range(1 if sampling.max_tokens == 0 else sampling.n)
        ]

    def _deltas(self, request: GenerateRequest, choice: _Choice, token: TokenOutput, index: int) -> list[Delta]:
        """What one token adds to the answer, which may be nothing yet."""
        if request.sampling.max_tokens == 0:
            return [Delta(each, finish_reason="length") for each in range(request.choices)]
        _, sample, finish_reason, _ = token
        shown = None if finish_reason == "stop" else sample.token_id
        text = choice.detokenizer.push(shown, last=finish_reason is not None)
        if stop_sequence := choice.detokenizer.stop_sequence:
            finish_reason = "stop"
        logprobs: tuple[TokenLogprob, ...] = ()
        # Evaluation harnesses drop an echo's last entry as the generated token's, so even a stop token must have one.
        if sample.logprob is not None and (shown is not None or request.echo):
            logprobs = (token_logprob(self._tokenizer, sample.token_id, sample.logprob, sample.top),)
        delta = Delta(index, text, logprobs, finish_reason)
        if choice.parser:
            delta = choice.parser.parse(delta)
        if delta.finish_reason:
            return [replace(delta, structured=request.schema is not None, stop_sequence=stop_sequence)]
        return [delta] if delta.text or delta.logprobs or delta.reasoning or delta.calls else []


def _image_inputs(request: GenerateRequest, files: list[bytes]) -> list[ImageInput]:
    return [
        ImageInput(data, size_of(data, ("messages", image.message, "content")), image.low_detail)
        for image, data in zip(request.images, files, strict=True)
    ]

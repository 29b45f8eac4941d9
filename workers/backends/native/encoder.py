"""The backend for an encoder model on Slackwater's own engine."""

import socket
from collections.abc import AsyncGenerator
from dataclasses import replace

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import EncodeRequest, Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import Settings
from slackwater.engine.config import EncoderEngineConfig
from slackwater.engine.frontend.encoder_tokenizer import EncoderTokenizer
from slackwater.engine.inputs import PoolingRequest
from slackwater.engine.messages import Aborted, EngineReady
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.outputs import Floats
from slackwater.workers.backends.native.engine_client import WRONG_TASK, EngineBackend, EngineClient
from slackwater.workers.backends.partial_usage import PartialUsage
from slackwater.workers.backends.pooling import to_pooling_output

_ITEMS_PER_SLOT = 4  # Texts hold no KV cache, and the more that wait, the less padding a step needs.


class EncoderBackend(EngineBackend):
    def __init__(
        self,
        engine: EngineClient,
        tokenizer: EncoderTokenizer,
        checkpoint: EncoderCheckpoint,
        ready: EngineReady,
        settings: Settings,
    ) -> None:
        super().__init__(engine, replace(checkpoint.info, context_length=ready.context_length), ready, settings)
        self.slots *= _ITEMS_PER_SLOT
        self._tokenizer = tokenizer
        self._checkpoint = checkpoint

    @classmethod
    async def connect(cls, sock: socket.socket, checkpoint: EncoderCheckpoint, settings: Settings) -> "EncoderBackend":
        length = min(checkpoint.info.context_length, settings.context_length or 1 << 31)
        config = EncoderEngineConfig(
            checkpoint, settings.data_dir / "devices", settings.device, settings.threads, length
        )
        engine, ready, tokenizer = await EngineClient.open(sock, config, lambda: EncoderTokenizer(checkpoint, length))
        return cls(engine, tokenizer, checkpoint, ready, settings)

    async def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        if not isinstance(request, EncodeRequest) or (self._checkpoint.scores and request.query is None):
            raise RequestError.of(WRONG_TASK)
        if request.pooling and self._checkpoint.pooling is None:
            raise RequestError(
                Kind.INVALID_REQUEST, "This model pools by its last token; leave `pooling` out.", "pooling"
            )
        longest_prompt = max((len(text) for _, text in self._checkpoint.prompts), default=0)
        size = request.characters + (20 + longest_prompt) * len(request.texts)
        texts = await self._tokenized(lambda: self._tokenizer.texts(request), tier, account, size)
        pooling = request.pooling or self._checkpoint.pooling
        # The engine ignores the pooling for a model that pools by its last token.
        pooled = PoolingRequest(next(self._ids), tier, texts, pooling or "mean", account.encode())
        usage, reader = Usage(sum(len(text.token_ids) for text in texts)), self._engine.start(tier, pooled)
        outputs: Floats | Failure | None = None

        async def partial_usage() -> Usage:
            ending = await reader.get() if outputs is None else outputs
            if isinstance(ending, Aborted):
                return Usage(ending.prompt_tokens)
            return Usage() if isinstance(ending, Failure) else usage

        report = PartialUsage.provide(partial_usage)
        try:
            outputs = await reader.get()
        finally:
            self._engine.abort(pooled.id, report=report)
        if isinstance(outputs, Failure):
            raise RequestError.of(outputs)
        self._usage += usage
        scores = outputs[:, 0].tolist() if self._checkpoint.scores else None
        yield Delta(usage=usage, pooling_output=to_pooling_output(request, usage, outputs, scores, pooling))

"""The backend for an encoder model on Slackwater's own engine."""

import socket
from collections.abc import AsyncGenerator
from dataclasses import replace

from slackwater.core.errors import Failure, RequestError
from slackwater.core.requests import EncodeRequest, Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import Settings
from slackwater.engine.execution.sampler import Floats
from slackwater.engine.frontend.encoder_tokenizer import EncoderTokenizer
from slackwater.engine.messages import Loaded
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.scheduling.encoder_scheduler import EncoderLoad, Job
from slackwater.workers.backends.native.engine_client import WRONG_TASK, Connection, EngineBackend
from slackwater.workers.backends.pooling import to_pooling_output

_ITEMS_PER_SLOT = 4  # Texts hold no cache, and the more of them wait, the closer in length a step's are.


class EncoderBackend(EngineBackend):
    def __init__(
        self,
        connection: Connection,
        tokenizer: EncoderTokenizer,
        checkpoint: EncoderCheckpoint,
        loaded: Loaded,
        settings: Settings,
    ) -> None:
        super().__init__(connection, replace(checkpoint.info, context_length=loaded.context_length), loaded, settings)
        self.slots *= _ITEMS_PER_SLOT
        self._tokenizer = tokenizer
        self._checkpoint = checkpoint

    @classmethod
    async def connect(cls, sock: socket.socket, checkpoint: EncoderCheckpoint, settings: Settings) -> "EncoderBackend":
        length = min(checkpoint.info.context_length, settings.context_length or 1 << 31)
        load = EncoderLoad(checkpoint, settings.data_dir / "devices", settings.device, settings.threads, length)
        connection, loaded, tokenizer = await Connection.open(sock, load, lambda: EncoderTokenizer(checkpoint, length))
        return cls(connection, tokenizer, checkpoint, loaded, settings)

    async def generate(self, request: Request, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        if not isinstance(request, EncodeRequest) or (self._checkpoint.scores and request.query is None):
            raise RequestError.of(WRONG_TASK)
        size = request.characters + 20 * len(request.texts)
        texts = await self._tokenized(lambda: self._tokenizer.texts(request), tier, size)
        job = Job(next(self._ids), tier, texts, request.pooling or self._checkpoint.pooling)
        try:
            outputs: Floats | Failure = await self._connection.start(tier, job).get()
        finally:
            self._connection.abort(job.id)
        if isinstance(outputs, Failure):
            raise RequestError.of(outputs)
        usage = Usage(sum(len(text.token_ids) for text in texts))
        self._usage += usage
        scores = outputs[:, 0].tolist() if self._checkpoint.scores else None
        yield Delta(usage=usage, pooling_output=to_pooling_output(request, usage, outputs, scores, job.pooling))

"""Texts to tokens for an encoder. This runs in the worker."""

from typing import Any

from tokenizers import Tokenizer

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.scheduling.encoder_scheduler import Text


class EncoderTokenizer:
    def __init__(self, checkpoint: EncoderCheckpoint, context_length: int) -> None:
        self._checkpoint, self._context_length = checkpoint, context_length
        self._codec = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        self._codec.no_padding()
        self._codec.enable_truncation(context_length + 1)  # One more, which shows that a text is too long.
        self._cutting = Tokenizer.from_str(self._codec.to_str())
        self._cutting.enable_truncation(context_length)

    def texts(self, request: EncodeRequest) -> list[Text]:
        """For a model that embeds, a query is the first of them."""
        texts, query = [self._clean(text) for text in request.texts], self._clean(request.query or "")
        inputs: list[Any] = texts
        if request.query is not None and self._checkpoint.scores:
            # Cutting a pair keeps every combination of its parts' leftovers, so each part is cut first.
            query = self._head(query)
            inputs = [(query, self._head(text)) for text in texts]
        elif request.query is not None:
            inputs = [query, *texts]
        # One at a time: the library has one pool of threads, where a sync request would wait behind a queued one.
        codec = self._cutting if request.truncate else self._codec
        encodings = [codec.encode_batch_fast([each])[0] for each in inputs]
        for index, encoding in enumerate(encodings, len(texts) - len(inputs)):
            if len(encoding) > self._context_length:
                which = "The query" if index < 0 else f"Text {index}" + ", with the query," * self._checkpoint.scores
                limit = f"this model's maximum context length of {self._context_length} tokens"
                message = f"{which} is past {limit}: shorten it, or set `truncate_inputs` to true."
                raise RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message)
        return [Text(encoding.ids, encoding.type_ids) for encoding in encodings]

    def _head(self, text: str) -> str:
        if len(text) <= self._context_length:
            return text
        return text[
            : max((end for _, end in self._codec.encode_batch([text], add_special_tokens=False)[0].offsets), default=0)
        ]

    def _clean(self, text: str) -> str:
        return text.strip().lower() if self._checkpoint.lower_case else text.strip()

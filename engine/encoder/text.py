"""Texts to tokens for an encoder. This runs in the worker."""

from typing import Any

from tokenizers import Tokenizer

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest
from slackwater.engine.encoder.checkpoint import EncoderCheckpoint
from slackwater.engine.encoder.jobs import Text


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
        if request.query is not None:
            inputs = [(query, text) for text in texts] if self._checkpoint.scores else [query, *texts]
        encodings = (self._cutting if request.truncate else self._codec).encode_batch_fast(inputs)
        for index, encoding in enumerate(encodings, len(texts) - len(inputs)):
            if len(encoding) > self._context_length:
                which = "The query" if index < 0 else f"Text {index}" + ", with the query," * self._checkpoint.scores
                limit = f"this model's maximum context length of {self._context_length} tokens"
                message = f"{which} is past {limit}: shorten it, or set `truncate_inputs` to true."
                raise RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message)
        return [Text(encoding.ids, encoding.type_ids) for encoding in encodings]

    def _clean(self, text: str) -> str:
        return text.strip().lower() if self._checkpoint.lower_case else text.strip()

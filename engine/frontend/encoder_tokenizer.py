"""Turns the texts of an embedding or rerank request into tokens for an encoder."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest
from slackwater.engine.inputs import TokenizedText


class EncoderTokenizer:
    def __init__(self, folder: Path, context_length: int, *, scores: bool, lower_case: bool) -> None:
        """`scores`: the model is a cross-encoder, which reads the query together with each text."""
        self._context_length, self._scores, self._lower_case = context_length, scores, lower_case
        self._codec = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._codec.no_padding()
        self._codec.enable_truncation(context_length + 1)  # One more, which shows that a text is too long.
        self._truncating = Tokenizer.from_str(self._codec.to_str())
        self._truncating.enable_truncation(context_length)

    def texts(self, request: EncodeRequest) -> list[TokenizedText]:
        """For a model that embeds, a query comes first in the result, as a text of its own."""
        texts, query = [self._clean(text) for text in request.texts], self._clean(request.query or "")
        inputs: list[Any] = texts
        if request.query is not None and self._scores:
            # The library keeps every combination of what it truncates off a pair, so each part is shortened first.
            query = self._head(query)
            inputs = [(query, self._head(text)) for text in texts]
        elif request.query is not None:
            inputs = [query, *texts]
        # One at a time: the library has one pool of threads, where a sync request would wait behind a queued one.
        codec = self._truncating if request.truncate else self._codec
        tokenized = [codec.encode_batch_fast([each])[0] for each in inputs]
        for index, each in enumerate(tokenized, len(texts) - len(inputs)):
            if len(each) > self._context_length:
                which = "The query" if index < 0 else f"Text {index}" + ", with the query," * self._scores
                limit = f"this model's maximum context length of {self._context_length} tokens"
                message = f"{which} is past {limit}: shorten it, or set `truncate_inputs` to true."
                raise RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message)
        return [TokenizedText(each.ids, each.type_ids) for each in tokenized]

    def _head(self, text: str) -> str:
        if len(text) <= self._context_length:
            return text
        return text[
            : max((end for _, end in self._codec.encode_batch([text], add_special_tokens=False)[0].offsets), default=0)
        ]

    def _clean(self, text: str) -> str:
        return text.strip().lower() if self._lower_case else text.strip()

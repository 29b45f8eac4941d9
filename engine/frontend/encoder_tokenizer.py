"""Turns the texts of an embedding or rerank request into tokens for an encoder."""

from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer

from slackwater.core.errors import Kind, RequestError
from slackwater.core.prompts import DOCUMENT, QUERY, SYNONYMS, require_prompt
from slackwater.core.requests import EncodeRequest, Pooling
from slackwater.engine.inputs import TokenizedText


class EncoderSource(Protocol):
    """The part of an `EncoderCheckpoint` that tokenizing needs."""

    @property
    def folder(self) -> Path: ...

    @property
    def scores(self) -> bool: ...

    @property
    def pooling(self) -> Pooling | None: ...

    @property
    def lower_case(self) -> bool: ...

    @property
    def prompts(self) -> tuple[tuple[str, str], ...]: ...

    @property
    def default_prompt_name(self) -> str | None: ...

    @property
    def pools_prompt(self) -> bool: ...


class EncoderTokenizer:
    def __init__(self, checkpoint: EncoderSource, context_length: int) -> None:
        self._checkpoint, self._context_length, self._scores = checkpoint, context_length, checkpoint.scores
        self._prompts = dict(checkpoint.prompts)
        self._codec = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        self._codec.no_padding()
        self._codec.enable_truncation(context_length + 1)  # One more, which shows that a text is too long.
        self._truncating = Tokenizer.from_str(self._codec.to_str())
        self._truncating.enable_truncation(context_length)

    def texts(self, request: EncodeRequest) -> list[TokenizedText]:
        """For a model that embeds, a query comes first in the result, as a text of its own."""
        before_query, before_text = self._prompts_for(request)
        texts = [self._clean(before_text + text) for text in request.texts]
        query = self._clean(before_query + (request.query or ""))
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
            if not len(each):
                raise RequestError(Kind.INVALID_REQUEST, "This model cannot embed an empty text; leave it out.")
        return [TokenizedText(each.ids, each.type_ids) for each in tokenized]

    def _prompts_for(self, request: EncodeRequest) -> tuple[str, str]:
        """What goes before the query, and before each text."""
        name = request.prompt_name
        if request.query is None:
            prompts = "", self._prompt(name)
        elif self._scores:
            prompts = self._prompt(name), ""
        elif self._prompt(QUERY) or self._prompt(DOCUMENT):
            prompts = self._prompt(name or QUERY), self._prompt(DOCUMENT)
        else:
            prompts = self._prompt(name), self._prompt(name)
        if any(prompts) and not self._checkpoint.pools_prompt:
            message = (
                "This model leaves its prompt out of the pooling (`include_prompt` is false), which Slackwater "
                "cannot do; use the model without a prompt, or choose another."
            )
            raise RequestError(Kind.INVALID_REQUEST, message, "prompt_name")
        return prompts

    def _prompt(self, name: str | None) -> str:
        default = self._prompts.get(self._checkpoint.default_prompt_name or "", "")
        if name is None:
            return default
        require_prompt(name, self._prompts)
        # As in sentence-transformers, a query or a document with no prompt of its own gets none, and not the default.
        otherwise = "" if name in (QUERY, DOCUMENT) or name in self._prompts else default
        return next(filter(None, map(self._prompts.get, SYNONYMS.get(name, [name]))), otherwise)

    def _head(self, text: str) -> str:
        if len(text) <= self._context_length:
            return text
        return text[
            : max((end for _, end in self._codec.encode_batch([text], add_special_tokens=False)[0].offsets), default=0)
        ]

    def _clean(self, text: str) -> str:
        text = text.strip() if self._checkpoint.pooling else text  # To a decoder, spaces at either end are tokens.
        return text.lower() if self._checkpoint.lower_case else text

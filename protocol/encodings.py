"""Embeddings and rerank: requests and answers in both dialects."""

import base64
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.core.requests import EncodeRequest, Pooling
from slackwater.core.results import Encoding
from slackwater.protocol.answers import TokenUsage
from slackwater.protocol.generation import MAX_INT32, CallFields
from slackwater.protocol.reading import Path, refusal
from slackwater.protocol.schema import Body, optional, required, validate

MAX_TEXTS = 4096
_TEXTS = f"a string, or a list of 1 to {MAX_TEXTS:,} strings"
_MODEL = "the name of a model, as /v1/models lists it"
_COUNT = "a whole number from 1 to 2,147,483,647"
_Several = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)


class _EncodeFields(CallFields):
    pooling: Pooling | None = optional('"mean" or "cls"; the default is the alias\'s, or else the model\'s own')
    truncate_inputs: bool | None = optional("true or false; true cuts a text that is past the context limit")


class Context(Body):
    text: str = required("a string")


class EncodeInput(_EncodeFields):
    """For an encoder model: `text` to embed, or `contexts` to score against a `query`."""

    text: str | Annotated[list[str], _Several] | None = optional(_TEXTS)
    query: str | None = optional("a string")
    contexts: Annotated[list[Context], _Several] | None = optional(
        f'a list of 1 to {MAX_TEXTS:,} objects such as {{"text": "Hello"}}'
    )
    top_k: int | None = optional(f"{_COUNT}; how many of the best scores to keep", ge=1, le=MAX_INT32)
    external_reference: str | None = optional("a string; a queued request's result carries it back")

    def request(self, at: Path) -> EncodeRequest:
        if (self.text is None) == (self.contexts is None):
            raise refusal(at, "must have either `text` or `contexts`; send one of them")
        texts = [self.text] if isinstance(self.text, str) else self.text or [each.text for each in self.contexts or ()]
        form = "response" if self.contexts else ""
        return EncodeRequest(tuple(texts), self.query, self.pooling, bool(self.truncate_inputs), self.top_k, form=form)


def asks_to_encode(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("prompt") is not None or value.get("messages") is not None:
        return False
    return "text" in value or "contexts" in value or "query" in value


class Score(Struct):
    id: int
    score: float


class EncodeOutput(Struct):
    """`data` holds the vectors of `text`. `response` holds scores, or the vectors of `contexts` with no `query`."""

    usage: TokenUsage
    data: list[list[float]] | UnsetType = UNSET
    response: list[Score | list[float]] | UnsetType = UNSET
    shape: tuple[int, int] | UnsetType = UNSET
    pooling: str | UnsetType = UNSET


def encode_output(encoding: Encoding) -> EncodeOutput:
    usage = TokenUsage.of(encoding.usage)
    if not encoding.vectors:
        return EncodeOutput(usage, response=[Score(*pair) for pair in encoding.scores])
    vectors = encoding.floats()
    output = EncodeOutput(usage, shape=(len(vectors), len(vectors[0])), pooling=encoding.pooling or UNSET)
    setattr(output, "response" if encoding.form == "response" else "data", vectors)
    return output


class EmbeddingRequest(_EncodeFields):
    model: str = required(_MODEL)
    input: str | Annotated[list[str], _Several] = required(
        f"{_TEXTS} (token ids belong to another tokenizer: in LangChain, set check_embedding_ctx_length=False)"
    )
    encoding_format: Literal["float", "base64"] | None = optional('"float" or "base64"')
    dimensions: int | None = optional(f"{_COUNT}; vectors are cut to it and normalized", ge=1, le=MAX_INT32)


class RerankRequest(_EncodeFields):
    model: str = required(_MODEL)
    query: str = required("a string")
    documents: Annotated[list[str], _Several] = required(f"a list of 1 to {MAX_TEXTS:,} strings")
    top_n: int | None = optional(f"{_COUNT}; how many of the best to keep", ge=1, le=MAX_INT32)


def parse_embedding(value: Any) -> tuple[EmbeddingRequest, EncodeRequest]:
    body = validate(EmbeddingRequest, value)
    texts, truncate = (body.input,) if isinstance(body.input, str) else tuple(body.input), bool(body.truncate_inputs)
    return body, EncodeRequest(texts, None, body.pooling, truncate, None, body.dimensions, body.encoding_format or "")


def parse_rerank(value: Any) -> tuple[RerankRequest, EncodeRequest]:
    body = validate(RerankRequest, value)
    return body, EncodeRequest(tuple(body.documents), body.query, body.pooling, bool(body.truncate_inputs), body.top_n)


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct, tag_field="object", tag="list"):
    data: list[Embedding]
    model: str
    usage: TokenUsage


def embedding_list(model: str, encoding: Encoding) -> EmbeddingList:
    packed = encoding.form == "base64"
    vectors: Any = [base64.b64encode(vector).decode() for vector in encoding.vectors] if packed else encoding.floats()
    return EmbeddingList([Embedding(*pair) for pair in enumerate(vectors)], model, TokenUsage.of(encoding.usage))


class Relevance(Struct):
    index: int
    relevance_score: float


class Ranking(Struct):
    """Best first."""

    results: list[Relevance]
    model: str
    usage: TokenUsage


def ranking(model: str, encoding: Encoding) -> Ranking:
    return Ranking([Relevance(*pair) for pair in encoding.scores], model, TokenUsage.of(encoding.usage))

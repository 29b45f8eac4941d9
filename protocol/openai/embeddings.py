"""The requests and responses of `/v1/embeddings` and `/v1/rerank`."""

import base64
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.core.requests import EncodeRequest
from slackwater.core.results import PoolingOutput
from slackwater.protocol.common.body import optional, required, validate
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.pooling import COUNT, MAX_TEXTS, TEXT_LIST_LIMITS, TEXTS, PoolingFields
from slackwater.protocol.openai.completion_objects import TokenUsage
from slackwater.protocol.openai.models import MODEL

_MAX_RANK_FIELDS = 16


class EmbeddingRequest(PoolingFields):
    model: str = required(MODEL)
    input: str | Annotated[list[str], TEXT_LIST_LIMITS] = required(
        f"{TEXTS} (token ids belong to another tokenizer: in LangChain, set check_embedding_ctx_length=False)"
    )
    encoding_format: Literal["float", "base64"] | None = optional('"float" or "base64"')
    dimensions: int | None = optional(f"{COUNT}; vectors are cut to it and normalized", ge=1, le=MAX_INT32)


class RerankRequest(PoolingFields):
    model: str = required(MODEL)
    query: str = required("a string")
    documents: Annotated[list[str | dict[str, Any]], TEXT_LIST_LIMITS] = required(
        f'a list of 1 to {MAX_TEXTS:,} strings, or objects such as {{"text": "Hello"}}'
    )
    top_n: int | None = optional(f"{COUNT}; how many of the best to keep", ge=1, le=MAX_INT32)
    return_documents: bool | None = optional("true or false; true adds its `document` to each result")
    rank_fields: Annotated[list[str], Field(min_length=1, max_length=_MAX_RANK_FIELDS, fail_fast=True)] | None = (
        optional(
            f"a list of 1 to {_MAX_RANK_FIELDS} strings; the keys of a document that are scored, by default `text`"
        )
    )

    def text_of(self, index: int) -> str:
        """Several fields are scored as lines of `key: value`."""
        if isinstance(document := self.documents[index], str):
            return document
        keys = list(dict.fromkeys(self.rank_fields or ["text"]))
        for key in keys:
            if not isinstance(document.get(key), str):
                problem = f"must have a string in `{printable(key)}`; add it, or name other keys in `rank_fields`"
                raise field_error(("documents", index), problem)
        return str(document[keys[0]]) if len(keys) == 1 else "\n".join(f"{key}: {document[key]}" for key in keys)


def parse_embedding(value: Any) -> tuple[EmbeddingRequest, EncodeRequest]:
    body = validate(EmbeddingRequest, value)
    texts, truncate = (body.input,) if isinstance(body.input, str) else tuple(body.input), bool(body.truncate_inputs)
    form, forwarded = body.encoding_format or "", body.forwarded(value)
    return body, EncodeRequest(
        texts, None, body.pooling, truncate, None, body.dimensions, form, forwarded, body.chosen_prompt
    )


def parse_rerank(value: Any) -> tuple[RerankRequest, EncodeRequest]:
    body = validate(RerankRequest, value)
    texts, truncate = tuple(map(body.text_of, range(len(body.documents)))), bool(body.truncate_inputs)
    return body, EncodeRequest(
        texts,
        body.query,
        body.pooling,
        truncate,
        body.top_n,
        forwarded=body.forwarded(value),
        prompt_name=body.chosen_prompt,
    )


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct, tag_field="object", tag="list"):
    data: list[Embedding]
    model: str
    usage: TokenUsage


def embedding_list(model: str, output: PoolingOutput) -> EmbeddingList:
    packed = output.form == "base64"
    vectors: Any = [base64.b64encode(vector).decode() for vector in output.vectors] if packed else output.floats()
    return EmbeddingList([Embedding(*pair) for pair in enumerate(vectors)], model, TokenUsage.of(output.usage))


class Relevance(Struct):
    index: int
    relevance_score: float
    document: dict[str, Any] | UnsetType = UNSET


class Ranking(Struct):
    """The documents' scores, best first."""

    results: list[Relevance]
    model: str
    usage: TokenUsage


def ranking(body: RerankRequest, output: PoolingOutput) -> Ranking:
    results = [Relevance(*pair) for pair in output.scores]
    for result in results if body.return_documents else ():
        given = body.documents[result.index]
        result.document = {"text": given} if isinstance(given, str) else given
    return Ranking(results, body.model, TokenUsage.of(output.usage))

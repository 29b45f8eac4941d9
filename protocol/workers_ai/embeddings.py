"""Workers AI's embedding and rerank requests, and their outputs."""

from typing import Annotated, Any

from msgspec import UNSET, Struct, UnsetType

from slackwater.core.requests import EncodeRequest, Forwarded
from slackwater.core.results import PoolingOutput
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.common.field_errors import FieldPath, field_error
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.pooling import COUNT, MAX_TEXTS, TEXT_LIST_LIMITS, TEXTS, PoolingFields
from slackwater.protocol.openai.completion_objects import TokenUsage


class Context(Body):
    text: str = required("a string")


class EncodeInput(PoolingFields):
    """For an encoder model: `text` to embed, or `contexts` to score against a `query`."""

    text: str | Annotated[list[str], TEXT_LIST_LIMITS] | None = optional(TEXTS)
    query: str | None = optional("a string")
    contexts: Annotated[list[Context], TEXT_LIST_LIMITS] | None = optional(
        f'a list of 1 to {MAX_TEXTS:,} objects such as {{"text": "Hello"}}'
    )
    top_k: int | None = optional(f"{COUNT}; how many of the best scores to keep", ge=1, le=MAX_INT32)
    external_reference: str | None = optional("a string; a queued request's result carries it back")

    def request(self, at: FieldPath, forwarded: Forwarded) -> EncodeRequest:
        if (self.text is None) == (self.contexts is None):
            raise field_error(at, "must have either `text` or `contexts`; send one of them")
        texts = [self.text] if isinstance(self.text, str) else self.text or [each.text for each in self.contexts or ()]
        form, truncate = "response" if self.contexts else "", bool(self.truncate_inputs)
        return EncodeRequest(
            tuple(texts), self.query, self.pooling, truncate, self.top_k, None, form, forwarded, self.chosen_prompt
        )


def is_encode_input(value: Any) -> bool:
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


def encode_output(pooled: PoolingOutput) -> EncodeOutput:
    usage = TokenUsage.of(pooled.usage)
    if not pooled.vectors:
        return EncodeOutput(usage, response=[Score(*pair) for pair in pooled.scores])
    vectors = pooled.floats()
    output = EncodeOutput(usage, shape=(len(vectors), len(vectors[0])), pooling=pooled.pooling or UNSET)
    setattr(output, "response" if pooled.form == "response" else "data", vectors)
    return output

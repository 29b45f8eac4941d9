"""Chat and text completions in OpenAI's shapes, which Workers AI shares: whole, and as chunks of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from slackwater.core.results import Candidate, Choice, FinishReason, Generation, TokenLogprob, ToolCall, Usage
from slackwater.protocol.common.errors import OpenAIError
from slackwater.protocol.openai.extra_fields import with_extra_fields

# JSON has no -inf; this is the figure that OpenAI gives an impossible token.
_MIN_LOGPROB = -9999.0

StreamFinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True, slots=True)
class ResponseMeta:
    """The fields that identify a response. Every chunk of a stream repeats them."""

    id: str
    created: int
    model: str
    service_tier: str | UnsetType = UNSET


class PromptDetails(Struct):
    cached_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails

    @classmethod
    def of(cls, usage: Usage) -> "TokenUsage":
        return cls(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, PromptDetails(usage.cached_tokens))


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChosenLogprob]
    refusal: None = None


def chat_logprobs(entries: Sequence[TokenLogprob]) -> ChatLogprobs | None:
    def described(candidate: Candidate) -> tuple[str, float, list[int]]:
        return candidate.token, max(candidate.logprob, _MIN_LOGPROB), list(candidate.to_bytes())

    content = [
        ChosenLogprob(*described(entry.chosen), [TopLogprob(*described(each)) for each in entry.likeliest])
        for entry in entries
    ]
    return ChatLogprobs(content) if content else None


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def text_logprobs(entries: Sequence[TokenLogprob], offset: int = 0) -> TextLogprobs | None:
    """`offset` is `characters_in` the choice's tokens that came before these."""
    if not entries:
        return None
    logprobs = TextLogprobs([], [], [], [])
    for entry in entries:
        top: dict[str, float] = {}
        for each in (*entry.likeliest, entry.chosen):
            top.setdefault(_spelling(each), max(each.logprob, _MIN_LOGPROB))
        logprobs.tokens.append(_spelling(entry.chosen))
        logprobs.token_logprobs.append(None if entry.unscored else max(entry.logprob, _MIN_LOGPROB))
        logprobs.top_logprobs.append(None if entry.unscored else top)
        logprobs.text_offset.append(max(offset, 0))
        offset += characters_in(entry)
    return logprobs


def characters_in(entry: TokenLogprob) -> int:
    """How many characters of the text begin in this token."""
    own = len(entry.token) if entry.token_bytes is None else sum(byte >> 6 != 0b10 for byte in entry.token_bytes)
    return own - entry.hidden_characters


def _spelling(candidate: Candidate) -> str:
    """A text completion has no `bytes`, so OpenAI spells out those of a token that is not valid UTF-8."""
    if candidate.token_bytes is None:
        return candidate.token
    try:
        return candidate.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token_bytes)


class CalledFunction(Struct, gc=False):
    name: str | UnsetType
    arguments: str


class MessageCall(Struct, gc=False):
    """A tool call. In a stream, only its first chunk has the id, the type and the name."""

    function: CalledFunction
    id: str | UnsetType
    type: Literal["function"] | UnsetType
    index: int | UnsetType = UNSET

    @classmethod
    def of(cls, call: ToolCall, *, streamed: bool) -> "MessageCall":
        function = CalledFunction(call.name or UNSET, call.arguments)
        return cls(function, call.id or UNSET, "function" if call.id else UNSET, call.index if streamed else UNSET)


class AssistantMessage(Struct, kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MessageCall] | UnsetType = UNSET

    @classmethod
    def of(cls, choice: Choice) -> "AssistantMessage":
        calls = [MessageCall.of(call, streamed=False) for call in choice.calls]
        content = None if calls and not choice.text else choice.text
        return cls(content=content, reasoning_content=choice.reasoning or UNSET, tool_calls=calls or UNSET)


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


def chat_choices(generation: Generation) -> list[ChatChoice]:
    return [
        ChatChoice(index, AssistantMessage.of(choice), chat_logprobs(choice.logprobs), choice.finish_reason)
        for index, choice in enumerate(generation.choices)
    ]


class ChatCompletion(Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage
    service_tier: str | UnsetType = UNSET


def chat_completion(meta: ResponseMeta, generation: Generation) -> object:
    usage = TokenUsage.of(generation.usage)
    completion = ChatCompletion(
        f"chatcmpl-{meta.id}", meta.created, meta.model, chat_choices(generation), usage, meta.service_tier
    )
    return with_extra_fields(completion, [choice.extra for choice in generation.choices])


class TextChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: StreamFinishReason | None


class TextCompletion(Struct, tag_field="object", tag="text_completion", gc=False):
    """A whole answer, and also one chunk of a stream."""

    id: str
    created: int
    model: str
    choices: list[TextChoice]
    usage: TokenUsage | UnsetType | None = UNSET
    error: OpenAIError | UnsetType = UNSET


def text_completion(meta: ResponseMeta, generation: Generation) -> object:
    choices = [
        TextChoice(index, choice.text, text_logprobs(choice.logprobs), choice.finish_reason)
        for index, choice in enumerate(generation.choices)
    ]
    completion = TextCompletion(f"cmpl-{meta.id}", meta.created, meta.model, choices, TokenUsage.of(generation.usage))
    return with_extra_fields(completion, [choice.extra for choice in generation.choices])


class MessageDelta(Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MessageCall] | UnsetType = UNSET


class ChunkChoice(Struct, gc=False):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: StreamFinishReason | None = None


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk", gc=False):
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: TokenUsage | UnsetType | None = UNSET
    error: OpenAIError | UnsetType = UNSET
    service_tier: str | UnsetType = UNSET

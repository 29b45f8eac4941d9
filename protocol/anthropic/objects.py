"""The messages, token counts and models that Anthropic's clients read."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from slackwater.core.results import Choice, Delta, Generation, ToolCall, Usage

T = TypeVar("T")

ServiceTier = Literal["standard", "batch"]
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "schema_enforcement_failed"]

SIGNATURE = "unsigned"
"""Nothing checks a thinking block that comes back. Some clients drop one whose signature is empty."""

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any


Block = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int
    """The prompt's tokens that were not read from the prefix cache."""
    cache_read_input_tokens: int
    output_tokens: int
    service_tier: ServiceTier
    cache_creation_input_tokens: int = 0
    """Every prompt is cached, at no extra price."""

    @classmethod
    def of(cls, usage: Usage, tier: ServiceTier = "standard") -> "MessageUsage":
        return cls(usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens, tier)


class MessageObject(Struct, tag="message"):
    id: str
    model: str
    content: list[Block]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class ModelInfoObject(Struct, tag="model"):
    id: str
    display_name: str
    created_at: datetime
    max_input_tokens: int
    max_tokens: int
    lifecycle: Literal["active"] = "active"


class CursorPage(Struct, Generic[T]):
    """Pass `last_id` as `after_id` for the next page, or `first_id` as `before_id` for the one before."""

    data: list[T]
    has_more: bool
    first_id: str | None
    last_id: str | None


def cursor_page(data: list[Any], has_more: bool) -> CursorPage[Any]:
    return CursorPage(data, has_more, data[0].id if data else None, data[-1].id if data else None)


def message_id(request_id: str) -> str:
    return f"msg_{request_id.replace('-', '')}"


def message_object(
    request_id: str, model: str, generation: Generation, tier: ServiceTier = "standard"
) -> MessageObject:
    choice = generation.choices[0]
    content: list[Block] = [ThinkingBlock(choice.reasoning, SIGNATURE)] if choice.reasoning else []
    if choice.text.strip() or not choice.calls:
        content.append(TextBlock(choice.text))
    content += [
        ToolUseBlock(call.id, call.name, arguments) for call in choice.calls if (arguments := _input(call)) is not None
    ]
    usage = MessageUsage.of(generation.usage, tier)
    return MessageObject(message_id(request_id), model, content, *ending(choice, choice.calls), usage)


def empty_message(request_id: str, model: str, generation: Generation) -> MessageObject:
    """The answer to a `max_tokens` of 0."""
    return MessageObject(message_id(request_id), model, [], "max_tokens", None, MessageUsage.of(generation.usage))


def ending(last: Choice | Delta, calls: Iterable[ToolCall]) -> tuple[StopReason, str | None]:
    """The stop reason and the stop sequence. It is `tool_use` only if every call can be run."""
    whole = [_input(call) is not None for call in calls]
    if last.finish_reason == "length":
        return "max_tokens", None
    if whole and all(whole):
        return "tool_use", None
    if last.stop_sequence is not None:
        return "stop_sequence", last.stop_sequence
    return "schema_enforcement_failed" if whole else "end_turn", None


def _input(call: ToolCall) -> msgspec.Raw | None:
    """The arguments as they were written, so that no long number loses digits. None unless they are a JSON object."""
    try:
        _decode_object(arguments := call.arguments.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        return None
    # In valid JSON a line break is only white space, and a batch's results have one line each.
    return msgspec.Raw(arguments.replace("\n", " ").replace("\r", " "))

"""Deltas as server-sent events. Every stream has one finish reason per choice, at most one usage and one [DONE]."""

from collections import Counter

from msgspec import UNSET

from slackwater.core.errors import Failure
from slackwater.core.extra_fields import ExtraFields
from slackwater.core.results import Delta
from slackwater.protocol.common.errors import OpenAIError
from slackwater.protocol.common.sse import DONE, sse_event
from slackwater.protocol.openai.completion_objects import (
    ChatChunk,
    ChunkChoice,
    MessageCall,
    MessageDelta,
    ResponseMeta,
    TextChoice,
    TextCompletion,
    TokenUsage,
    characters_in,
    chat_logprobs,
    text_logprobs,
)
from slackwater.protocol.openai.extra_fields import with_extra_fields, with_usage_details


class ChatWriter:
    def __init__(self, meta: ResponseMeta, choices: int, include_usage: bool) -> None:
        self._head = f"chatcmpl-{meta.id}", meta.created, meta.model
        self._tier = meta.service_tier
        self._include_usage = include_usage
        self._no_usage = None if include_usage else UNSET
        self._last_extras: dict[int, ExtraFields | None] = {}
        self._unstarted = set(range(choices))
        self._unfinished = set(range(choices))

    def write(self, delta: Delta) -> bytes:
        message = MessageDelta(UNSET, delta.text or UNSET, delta.reasoning or UNSET)
        if delta.calls:
            message.tool_calls = [MessageCall.of(call, streamed=True) for call in delta.calls]
        if delta.index in self._unstarted:
            self._unstarted.remove(delta.index)
            message.role, message.content = "assistant", delta.text
        if delta.finish_reason:
            self._unfinished.discard(delta.index)
            self._last_extras[delta.index] = delta.extra
        logprobs = chat_logprobs(delta.logprobs) if delta.logprobs else None
        choice = ChunkChoice(delta.index, message, logprobs, delta.finish_reason)
        chunk = ChatChunk(*self._head, [choice], self._no_usage, service_tier=self._tier)
        events = sse_event(with_extra_fields(chunk, [delta.extra]) if delta.extra else chunk)
        if delta.usage is None:
            return events
        if self._include_usage:
            usage = with_usage_details(TokenUsage.of(delta.usage), self._last_extras.values())
            events += sse_event(ChatChunk(*self._head, [], usage))
        return events + DONE

    def fail(self, failure: Failure) -> bytes:
        choices = [ChunkChoice(index, MessageDelta(), None, "error") for index in sorted(self._unfinished)]
        return sse_event(ChatChunk(*self._head, choices, error=OpenAIError.of(failure))) + DONE


class TextWriter:
    def __init__(self, meta: ResponseMeta, choices: int, include_usage: bool) -> None:
        self._head = f"cmpl-{meta.id}", meta.created, meta.model
        self._include_usage = include_usage
        self._no_usage = None if include_usage else UNSET
        self._last_extras: dict[int, ExtraFields | None] = {}
        self._offsets: Counter[int] = Counter()
        self._unfinished = set(range(choices))

    def write(self, delta: Delta) -> bytes:
        logprobs = None
        if delta.logprobs:
            logprobs = text_logprobs(delta.logprobs, self._offsets[delta.index])
            self._offsets[delta.index] += sum(map(characters_in, delta.logprobs))
        if delta.finish_reason:
            self._unfinished.discard(delta.index)
            self._last_extras[delta.index] = delta.extra
        choice = TextChoice(delta.index, delta.text, logprobs, delta.finish_reason)
        chunk = TextCompletion(*self._head, [choice], self._no_usage)
        events = sse_event(with_extra_fields(chunk, [delta.extra]) if delta.extra else chunk)
        if delta.usage is None:
            return events
        if self._include_usage:
            usage = with_usage_details(TokenUsage.of(delta.usage), self._last_extras.values())
            events += sse_event(TextCompletion(*self._head, [], usage))
        return events + DONE

    def fail(self, failure: Failure) -> bytes:
        choices = [TextChoice(index, "", None, "error") for index in sorted(self._unfinished)]
        return sse_event(TextCompletion(*self._head, choices, error=OpenAIError.of(failure))) + DONE

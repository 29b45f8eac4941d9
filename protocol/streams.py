"""Deltas as server-sent events. Every stream has one finish reason per choice, at most one usage and one [DONE]."""

from collections import Counter
from typing import Protocol

import msgspec
from msgspec import UNSET, Struct

from slackwater.core.errors import Failure
from slackwater.core.results import Delta
from slackwater.protocol.answers import (
    ChatChunk,
    ChunkChoice,
    MessageCall,
    MessageDelta,
    ResponseChunk,
    Stamp,
    TextChoice,
    TextCompletion,
    TokenUsage,
    chat_logprobs,
    text_logprobs,
)
from slackwater.protocol.errors import OpenAIError, WorkersAIError

KEEP_ALIVE = b": keep-alive\n\n"
_DONE = b"data: [DONE]\n\n"
# JSON allows these raw, but clients that read with `str.splitlines` would cut an event at them.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_encode = msgspec.json.Encoder().encode


def json_line(value: object) -> bytes:
    return escape_line_breaks(_encode(value))


def escape_line_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def _event(chunk: Struct) -> bytes:
    return b"data: %b\n\n" % json_line(chunk)


class EventWriter(Protocol):
    def write(self, delta: Delta) -> bytes:
        """The events for one delta. The delta that carries the usage ends the stream."""

    def fail(self, failure: Failure) -> bytes:
        """End the stream early. Some clients look only at `error` and others only at the finish reason."""


class ChatWriter:
    def __init__(self, stamp: Stamp, choices: int, include_usage: bool) -> None:
        self._head = f"chatcmpl-{stamp.id}", stamp.created, stamp.model
        self._tier = stamp.service_tier
        self._include_usage = include_usage
        self._no_usage = None if include_usage else UNSET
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
        logprobs = chat_logprobs(delta.logprobs) if delta.logprobs else None
        choice = ChunkChoice(delta.index, message, logprobs, delta.finish_reason)
        events = _event(ChatChunk(*self._head, [choice], self._no_usage, service_tier=self._tier))
        if delta.usage is None:
            return events
        if self._include_usage:
            events += _event(ChatChunk(*self._head, [], TokenUsage.of(delta.usage)))
        return events + _DONE

    def fail(self, failure: Failure) -> bytes:
        choices = [ChunkChoice(index, MessageDelta(), None, "error") for index in sorted(self._unfinished)]
        return _event(ChatChunk(*self._head, choices, error=OpenAIError.of(failure))) + _DONE


class TextWriter:
    def __init__(self, stamp: Stamp, choices: int, include_usage: bool) -> None:
        self._head = f"cmpl-{stamp.id}", stamp.created, stamp.model
        self._include_usage = include_usage
        self._no_usage = None if include_usage else UNSET
        self._offsets: Counter[int] = Counter()
        self._unfinished = set(range(choices))

    def write(self, delta: Delta) -> bytes:
        logprobs = None
        if delta.logprobs:
            logprobs = text_logprobs(delta.logprobs, self._offsets[delta.index])
            self._offsets[delta.index] += sum(len(entry.token) for entry in delta.logprobs)
        if delta.finish_reason:
            self._unfinished.discard(delta.index)
        choice = TextChoice(delta.index, delta.text, logprobs, delta.finish_reason)
        events = _event(TextCompletion(*self._head, [choice], self._no_usage))
        if delta.usage is None:
            return events
        if self._include_usage:
            events += _event(TextCompletion(*self._head, [], TokenUsage.of(delta.usage)))
        return events + _DONE

    def fail(self, failure: Failure) -> bytes:
        choices = [TextChoice(index, "", None, "error") for index in sorted(self._unfinished)]
        return _event(TextCompletion(*self._head, choices, error=OpenAIError.of(failure))) + _DONE


class ResponseWriter:
    """Workers AI's older style, which has room for one choice and its text alone."""

    def write(self, delta: Delta) -> bytes:
        events = _event(ResponseChunk(delta.text)) if delta.text else b""
        if delta.usage is None:
            return events
        ending = ChunkChoice(0, MessageDelta(), None, delta.finish_reason)
        return events + _event(ResponseChunk("", [ending], TokenUsage.of(delta.usage))) + _DONE

    def fail(self, failure: Failure) -> bytes:
        ending = ChunkChoice(0, MessageDelta(), None, "error")
        return _event(ResponseChunk("", [ending], error=WorkersAIError.of(failure))) + _DONE

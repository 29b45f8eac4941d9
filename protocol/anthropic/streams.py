"""Deltas as the events of Anthropic's message stream."""

from slackwater.core.errors import Failure
from slackwater.core.results import Delta, ToolCall, Usage, merge_calls
from slackwater.protocol.anthropic.errors import anthropic_error
from slackwater.protocol.anthropic.objects import (
    SIGNATURE,
    Block,
    MessageObject,
    MessageUsage,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    ending,
    message_id,
)
from slackwater.protocol.common.sse import json_line


class MessageEventWriter:
    """A worker reports usage with its last delta, so `message_start` has zeros and `message_delta` every count."""

    def __init__(self, request_id: str, model: str) -> None:
        self._request_id = request_id
        start = MessageObject(message_id(request_id), model, [], None, None, MessageUsage.of(Usage()))
        self._events = [_event("message_start", message=start)]
        self._index = -1
        self._open: Block | None = None
        self._space = ""
        """White space that has not been sent, because it would be a block of its own if a tool call follows."""
        self._has_text = False
        self._fragments: list[ToolCall] = []
        self._block_of_call: dict[int, int] = {}

    def write(self, delta: Delta) -> bytes:
        if delta.reasoning:
            if not isinstance(self._open, ThinkingBlock):
                self._start(ThinkingBlock("", ""))
            self._add(self._index, type="thinking_delta", thinking=delta.reasoning)
        if isinstance(self._open, TextBlock) or delta.text.strip():
            self._add_text(delta.text)
        else:
            self._space += delta.text
        for fragment in delta.calls:
            self._add_fragment(fragment)
        if delta.usage:
            self._end(delta, delta.usage)
        events, self._events = self._events, []
        return b"".join(events)

    def fail(self, failure: Failure) -> bytes:
        return b"event: error\ndata: %b\n\n" % json_line(anthropic_error(failure, self._request_id)[1])

    def _add_text(self, text: str) -> None:
        if not isinstance(self._open, TextBlock):
            self._start(TextBlock(""))
            text, self._space, self._has_text = self._space + text, "", True
        if text:
            self._add(self._index, type="text_delta", text=text)

    def _add_fragment(self, fragment: ToolCall) -> None:
        self._fragments.append(fragment)
        if fragment.index not in self._block_of_call:
            self._start(ToolUseBlock(fragment.id, fragment.name, {}))
            self._block_of_call[fragment.index] = self._index
        if fragment.arguments:
            self._add(self._block_of_call[fragment.index], type="input_json_delta", partial_json=fragment.arguments)

    def _end(self, last: Delta, usage: Usage) -> None:
        if not (self._has_text or self._fragments):
            self._add_text("")
        self._stop()
        reason, sequence = ending(last, merge_calls(self._fragments))
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        self._events += [_event("message_delta", delta=delta, usage=MessageUsage.of(usage)), _event("message_stop")]

    def _start(self, block: Block) -> None:
        self._stop()
        self._index, self._open = self._index + 1, block
        self._events.append(_event("content_block_start", index=self._index, content_block=block))

    def _add(self, index: int, **delta: str) -> None:
        self._events.append(_event("content_block_delta", index=index, delta=delta))

    def _stop(self) -> None:
        if isinstance(self._open, ThinkingBlock):
            self._add(self._index, type="signature_delta", signature=SIGNATURE)
        if self._open is not None:
            self._events.append(_event("content_block_stop", index=self._index))


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json_line({"type": kind, **fields}))

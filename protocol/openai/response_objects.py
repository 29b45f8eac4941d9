"""Answers of OpenAI's Responses API: whole, and as the events of a stream."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from slackwater.core.errors import Failure, Kind
from slackwater.core.results import Choice, Delta, Generation, Usage
from slackwater.protocol.common.errors import openai_error
from slackwater.protocol.common.sse import json_line
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.openai.ids import openai_id

Item = dict[str, Any]


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class InputOutputUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int

    @classmethod
    def of(cls, usage: Usage) -> "InputOutputUsage":
        details = InputDetails(usage.cached_tokens)
        return cls(usage.prompt_tokens, details, usage.completion_tokens, OutputDetails(), usage.total_tokens)


class ResponseObject(Struct, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: str
    service_tier: str | UnsetType = UNSET
    output: list[Item] = []
    usage: InputOutputUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    background: bool = False
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, str] = {}
    parallel_tool_calls: bool = True
    temperature: float = 1.0
    text: dict[str, Any] | UnsetType = UNSET
    tool_choice: Any = "auto"
    tools: list[Any] = []
    top_p: float = 1.0


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True


def response_object(meta: ResponseMeta, echo: dict[str, Any], outcome: Generation | Failure | str) -> ResponseObject:
    """`outcome` is the response's result or, if it has not ended, its status."""
    response = ResponseObject(openai_id("resp", meta.id), meta.created, meta.model, "", meta.service_tier, **echo)
    if isinstance(outcome, str):
        response.status = outcome
    elif isinstance(outcome, Generation):
        choice = outcome.choices[0]
        truncated = choice.finish_reason == "length"
        response.status, response.usage = "incomplete" if truncated else "completed", InputOutputUsage.of(outcome.usage)
        response.incomplete_details = {"reason": "max_output_tokens"} if truncated else None
        response.output = _output(meta, choice, response.status)
    elif outcome.kind is Kind.CANCELLED:
        response.status = "cancelled"
    else:
        code = "invalid_prompt" if openai_error(outcome)[0] == 400 else "server_error"
        response.status, response.error = "failed", {"code": code, "message": outcome.message}
    return response


def _output(meta: ResponseMeta, choice: Choice, last_status: str) -> list[Item]:
    texts = [("reasoning", choice.reasoning)] * bool(choice.reasoning)
    texts += [("message", choice.text)] * bool(choice.text or not (choice.calls or texts))
    items = [_item(meta, index, kind, text) for index, (kind, text) in enumerate(texts)]
    for call in choice.calls:
        items.append(_item(meta, len(items), "function_call", call.arguments, call_id=call.id, name=call.name))
    items[-1]["status"] = last_status
    return items


def _item(meta: ResponseMeta, index: int, kind: str, text: str | None, **call: str) -> Item:
    """An output item. With `text` None, the item is still in progress."""
    prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[kind]
    item = {
        "id": f"{openai_id(prefix, meta.id)}_{index}",
        "type": kind,
        "status": "in_progress" if text is None else "completed",
    }
    if kind == "function_call":
        return item | call | {"arguments": text or ""}
    fields: Item = {"role": "assistant"} if kind == "message" else {"summary": []}
    return item | fields | {"content": [] if text is None else [_part(kind, text)]}


def _part(kind: str, text: str) -> Item:
    if kind == "message":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}


_EVENT_PREFIXES = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class ResponseEventWriter:
    """Writes the events of a streamed response.

    One output item is open at a time. The last event holds the items just as they were streamed.
    """

    def __init__(self, meta: ResponseMeta, echo: dict[str, Any]) -> None:
        self._meta, self._echo = meta, echo
        self._deltas: list[Delta] = []
        self._done: list[Item] = []
        self._open: Item | None = None
        self._texts: list[str] = []
        self._count = 0
        self._events: list[bytes] = []
        for name in ("created", "in_progress"):
            self._emit(name, response=response_object(meta, echo, "in_progress"))

    def write(self, delta: Delta) -> bytes:
        self._deltas.append(delta)
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                if not self._open or self._open["type"] != kind:
                    self._begin(kind)
                self._add(text)
        for call in delta.calls:
            if call.id:
                self._begin("function_call", call_id=call.id, name=call.name)
            self._add(call.arguments)
        if delta.usage:
            if not self._open:
                self._begin("message")
            response = response_object(self._meta, self._echo, Generation.from_deltas(self._deltas))
            self._close(response.status)
            response.output = self._done
            self._emit(response.status, response=response)
        return self._flush()

    def fail(self, failure: Failure) -> bytes:
        self._emit("failed", response=response_object(self._meta, self._echo, failure))
        return self._flush()

    def _begin(self, kind: str, **call: str) -> None:
        self._close("completed")
        self._open, self._texts = _item(self._meta, len(self._done), kind, None, **call), []
        self._emit("output_item.added", output_index=len(self._done), item=self._open)
        if kind != "function_call":
            self._emit_for_open_item("content_part.added", part=_part(kind, ""))

    def _add(self, text: str) -> None:
        if text and self._open:
            self._texts.append(text)
            self._emit_for_open_item(f"{_EVENT_PREFIXES[self._open['type']]}.delta", delta=text, logprobs=[])

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        kind, text = item["type"], "".join(self._texts)
        if kind == "function_call":
            self._emit_for_open_item(f"{_EVENT_PREFIXES[kind]}.done", arguments=text, name=item["name"])
            item["arguments"] = text
        else:
            self._emit_for_open_item(f"{_EVENT_PREFIXES[kind]}.done", text=text, logprobs=[])
            self._emit_for_open_item("content_part.done", part=_part(kind, text))
            item["content"] = [_part(kind, text)]
        self._emit("output_item.done", output_index=len(self._done), item=item | {"status": status})
        self._done.append(item | {"status": status})
        self._open = None

    def _emit_for_open_item(self, name: str, /, **fields: object) -> None:
        assert self._open is not None, "an item is open"
        self._emit(name, item_id=self._open["id"], output_index=len(self._done), content_index=0, **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        data = json_line({"type": f"response.{name}", "sequence_number": self._count, **fields})
        self._events.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), data))
        self._count += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

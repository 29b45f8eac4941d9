"""Requests as an attached server takes them, and its stream as deltas."""

import json
import uuid
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from slackwater.core.requests import GenerateRequest, Image
from slackwater.core.results import Candidate, Delta, FinishReason, TokenLogprob, ToolCall, Usage
from slackwater.workers.backends.attached.extra_fields import ExtraFieldsReader
from slackwater.workers.backends.attached.fields import Body as Body
from slackwater.workers.backends.attached.fields import generation_fields
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_NOT_STREAMED = ("prompt_logprobs", "return_meta_info", "return_prompt_token_ids")
"""vLLM and SGLang answer these only in a whole response."""
_NOT_OPENAI = "an event that is not in OpenAI's form"
_MAX_TOKENS = 1 << 24
"""No context is this long, so a larger count is a server's error."""
_MAX_DELTAS = 1 << 20
"""Ends a stream that ignores `max_tokens` and would go on for ever."""
_NO_LOGPROB = -9999.0
"""What OpenAI reports for a token that is too unlikely to have a logprob. llama.cpp writes that as null."""


def body_of(request: GenerateRequest, info: ServerInfo, images: Mapping[Image, str]) -> Body:
    """The body for one choice. It streams if it can: llama.cpp notices a closed connection only when it writes."""
    sampling, llama_cpp = request.sampling, info.kind is ServerKind.LLAMA_CPP
    body = generation_fields(request, info)
    body["stream"] = all(body.get(name) is None or body[name] is False for name in _NOT_STREAMED)
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
        # Ask for usage with every token, so that a preempted request's usage is known.
        if llama_cpp:
            body["timings_per_token"] = True
        elif info.can_resume:
            body["stream_options"]["continuous_usage_stats"] = True
    if sampling.max_tokens is not None:
        body["max_tokens"] = sampling.max_tokens
    top_logprobs = max(sampling.logprobs or 0, int(llama_cpp))  # llama.cpp reports no logprobs at all for 0.
    if request.messages is None:
        body["prompt"] = request.token_ids or request.text
        return body if sampling.logprobs is None else body | {"logprobs": top_logprobs}
    body["messages"] = [_message(request, index, info, images) for index in range(len(request.messages))]
    return body if sampling.logprobs is None else body | {"logprobs": True, "top_logprobs": top_logprobs}


def _message(request: GenerateRequest, index: int, info: ServerInfo, images: Mapping[Image, str]) -> Body:
    def part(each: str | Image) -> Body:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {
            "type": "image_url",
            "image_url": {"url": images[each]} | ({"detail": "low"} if each.low_detail else {}),
        }

    message = dict((request.messages or [])[index])
    if any(image.message == index for image in request.images):
        message["content"] = [part(each) for each in request.parts(index)]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_nested(call, number) for number, call in enumerate(calls)]
    if (thought := message.get("reasoning") or message.get("reasoning_content")) and info.kind is not ServerKind.OTHER:
        # Ollama reads only the first name, and SGLang and llama.cpp the second. vLLM has read each in its time.
        message = {"reasoning": thought, "reasoning_content": thought} | message
    return message


def _nested(call: Body, number: int) -> Body:
    """A tool call in OpenAI's nested format. Workers AI's calls are flat, with parsed arguments."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    function = {
        "name": function["name"],
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }
    return {"id": call.get("id") or f"call_{number}", "type": "function", "function": function}


class StreamReader:
    """One choice's stream. Its finish reason is held back, because the usage may follow it."""

    def __init__(self, request: GenerateRequest) -> None:
        self.usage = Usage()
        """The usage so far. If the server reports it only at the end, each event counts as one token until then."""
        self._structured, self._top_logprobs = request.schema is not None, request.sampling.logprobs
        self._one_call = request.tools is not None and not request.tools.parallel  # Ollama ignores that setting.
        fields, self._headers = (request.forwarded.fields, request.forwarded.headers) if request.forwarded else ({}, {})
        self._extra = ExtraFieldsReader(
            with_logprobs=bool(request.echo or fields.get("echo") or fields.get("logprob_token_ids"))
        )
        self._reason: str | None = None
        self._stop = request.sampling.stop
        self._stop_sequence: str | None = None
        self._calls: dict[object, int] = {}
        self._deltas = 0

    def events(self, upstream: Upstream, body: Body, timeout_s: float) -> AsyncGenerator[Body, None]:
        """Send the request. A whole response is its only event."""
        path = CHAT if "messages" in body else COMPLETIONS

        async def whole() -> AsyncGenerator[Body, None]:
            yield await upstream.json(path, body, timeout_s, headers=self._headers)

        if not body["stream"]:
            return whole()
        return upstream.events(path, body, timeout_s, self.progress, headers=self._headers)

    def progress(self) -> int:
        """A number that changes with each token, even one that the server holds back and only counts."""
        return self._deltas + self.usage.completion_tokens

    def read(self, event: Body) -> Delta | None:
        try:
            choice = event["choices"][0] if event.get("choices") else {}
            message = choice.get("delta") or choice.get("message") or {}
            self._extra.read(event, choice, message)
            delta = self._delta(choice, message)
            self.usage = usage_of(event) or self.usage + Usage(completion_tokens=delta is not None)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            raise ServerError(_NOT_OPENAI) from None
        self._deltas += delta is not None
        if self._deltas > _MAX_DELTAS:
            raise ServerError("an answer that does not end")
        return delta

    def last(self) -> Delta:
        if self._reason in (None, "abort", "error"):
            raise ServerUnavailable("it broke off the answer")
        reason: FinishReason = "length" if self._reason == "length" else "tool_calls" if self._calls else "stop"
        try:
            extra = self._extra.take_last()
        except (ValueError, OverflowError):
            raise ServerError(_NOT_OPENAI) from None
        last = Delta(finish_reason=reason, usage=self.usage, structured=self._structured, extra=extra)
        return replace(last, stop_sequence=self._stop_sequence)

    def _delta(self, choice: Body, message: Body) -> Delta | None:
        self._reason = _text(choice.get("finish_reason")) or self._reason
        # vLLM's name and SGLang's. Either may hold a token id instead.
        if (matched := choice.get("stop_reason") or choice.get("matched_stop")) in self._stop:
            self._stop_sequence = matched
        text = _text(message.get("content") or choice.get("text"))
        reasoning = _text(message.get("reasoning_content") or message.get("reasoning"))
        calls = tuple(self._call(number, fragment) for number, fragment in enumerate(message.get("tool_calls") or ()))
        if self._one_call:
            calls = tuple(call for call in calls if not call.index)
        positions = _candidates(choice.get("logprobs") or {})
        logprobs = tuple(TokenLogprob.of(chosen, top[: self._top_logprobs]) for chosen, top in positions)
        if not (text or reasoning or calls or logprobs):
            return None
        return Delta(0, text, logprobs, reasoning=reasoning, calls=calls, extra=self._extra.take())

    def _call(self, number: int, fragment: Body) -> ToolCall:
        """The calls of a whole response have no index."""
        function, server_index = fragment.get("function") or {}, fragment.get("index", number)
        if server_index in self._calls:
            return ToolCall(self._calls[server_index], arguments=_text(function.get("arguments")))
        self._calls[server_index] = index = len(self._calls)
        call_id = _text(fragment.get("id")) or f"call_{uuid.uuid4().hex[:24]}"
        return ToolCall(index, call_id, _text(function.get("name")), _text(function.get("arguments")))


def usage_of(event: Body) -> Usage | None:
    """Raises `ValueError` for a count that cannot be one."""
    if timings := event.get("timings"):  # llama.cpp's
        cached = _count(timings.get("cache_n"))
        return Usage(cached + _count(timings["prompt_n"]), cached, _count(timings["predicted_n"]))
    if usage := event.get("usage"):
        prompt = _count(usage.get("prompt_tokens", usage.get("total_tokens")))
        cached = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        return Usage(prompt, min(cached, prompt), _count(usage.get("completion_tokens")))
    return None


def _count(value: Any) -> int:
    if value is None:
        return 0
    if type(value) not in (int, float) or not 0 <= value <= _MAX_TOKENS or value % 1:
        raise ValueError("not a count of tokens")
    return int(value)


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError("not a string")
    return value or ""


def _candidate(token: object, logprob: Any, values: object = None) -> Candidate:
    if not isinstance(values, list | None):
        raise TypeError("not a list of bytes")
    text, token_bytes = _text(token), None if values is None else bytes(values)
    logprob = _NO_LOGPROB if logprob is None else logprob + 0.0  # Unlike `float`, this refuses a string.
    return Candidate(text, logprob, None if token_bytes == text.encode() else token_bytes)


def _candidates(payload: Body) -> list[tuple[Candidate, list[Candidate]]]:
    """The chosen token and the likeliest ones at each position, from a chat's format or a text completion's."""

    def of_chat(entry: Body) -> Candidate:
        return _candidate(entry["token"], entry["logprob"], entry.get("bytes"))

    if "content" in payload:
        return [(of_chat(each), [*map(of_chat, each.get("top_logprobs") or ())]) for each in payload["content"] or ()]
    tokens = payload.get("tokens") or []
    rows: Any = zip(
        tokens, payload.get("token_logprobs") or [], payload.get("top_logprobs") or [{}] * len(tokens), strict=True
    )
    return [(_candidate(*chosen), [_candidate(*each) for each in (top or {}).items()]) for *chosen, top in rows]

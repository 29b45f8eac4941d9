"""Requests as an attached server takes them, and its stream as deltas.

A body is built from our own types, so nothing that a client sent beside them, such as `priority`, reaches the server.
"""

import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from slackwater.core.requests import GenerateRequest, Image, Sampling, Tools
from slackwater.core.results import Delta, FinishReason, TokenLogprob, ToolCall, Usage
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable

Body = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_UNSET = Sampling()
_MAX_TOKENS = 1 << 24
"""No context is this long, so a larger count is a server's error."""
_MAX_DELTAS = 1 << 20
"""Ends a stream that ignores `max_tokens` and would go on for ever."""
_NO_LOGPROB = -9999.0
"""What OpenAI reports for a token that is too unlikely to have a logprob. llama.cpp writes that as null."""


def body_of(request: GenerateRequest, info: ServerInfo, images: Mapping[Image, str]) -> Body:
    """The body for one choice. It always streams: llama.cpp notices a closed connection only when it writes."""
    sampling, llama_cpp = request.sampling, info.kind is ServerKind.LLAMA_CPP
    body: Body = {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": sampling.max_tokens}
    for name in ("top_k", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "ignore_eos"):
        if (value := getattr(sampling, name)) != getattr(_UNSET, name):
            body[name] = value
    # Left out, these would get the server's own defaults.
    if llama_cpp:
        body |= {"top_k": sampling.top_k or 0, "min_p": 0, "repeat_penalty": sampling.repetition_penalty}
    elif info.can_resume or sampling.repetition_penalty != 1:
        body |= {"top_k": sampling.top_k or -1, "repetition_penalty": sampling.repetition_penalty}
    top_logprobs = max(sampling.logprobs or 0, int(llama_cpp))  # llama.cpp reports no logprobs at all for 0.
    # Ask for usage with every token, so that a preempted request's usage is known.
    if llama_cpp:
        body["timings_per_token"] = True
    elif info.can_resume:
        body["stream_options"]["continuous_usage_stats"] = True
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    if request.messages is None:
        body["prompt"] = request.token_ids or request.text
        if llama_cpp and request.schema is not None:
            body["json_schema"] = request.schema
        return body if sampling.logprobs is None else body | {"logprobs": top_logprobs}
    body["messages"] = [_message(request, index, images) for index in range(len(request.messages))]
    if sampling.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": top_logprobs}
    if request.template_kwargs:
        body["chat_template_kwargs"] = request.template_kwargs
    return body | _tools(request.tools, info) if request.tools else body


def _tools(tools: Tools, info: ServerInfo) -> Body:
    choice: object = "required" if tools.required else "auto"
    if tools.named and info.kind in (ServerKind.LLAMA_CPP, ServerKind.OLLAMA):  # They ignore a named choice.
        tools = Tools(tools.allowed, parallel=False)
    elif tools.named:
        choice = {"type": "function", "function": {"name": tools.named}}
    return {"tools": tools.nested(), "tool_choice": choice, "parallel_tool_calls": tools.parallel}


def _message(request: GenerateRequest, index: int, images: Mapping[Image, str]) -> Body:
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
        self._reason: str | None = None
        self._calls: dict[object, int] = {}
        self._deltas = 0

    def progress(self) -> int:
        """A number that changes with each token, even one that the server holds back and only counts."""
        return self._deltas + self.usage.completion_tokens

    def read(self, event: Body) -> Delta | None:
        try:
            delta = self._delta(event["choices"][0]) if event.get("choices") else None
            self.usage = usage_of(event) or self.usage + Usage(completion_tokens=delta is not None)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            raise ServerError("an event that is not in OpenAI's form") from None
        self._deltas += delta is not None
        if self._deltas > _MAX_DELTAS:
            raise ServerError("an answer that does not end")
        return delta

    def last(self) -> Delta:
        if self._reason in (None, "abort", "error"):
            raise ServerUnavailable("it broke off the answer")
        reason: FinishReason = "length" if self._reason == "length" else "tool_calls" if self._calls else "stop"
        return Delta(finish_reason=reason, usage=self.usage, structured=self._structured)

    def _delta(self, choice: Body) -> Delta | None:
        self._reason = choice.get("finish_reason") or self._reason
        payload = choice.get("delta") or {}
        text = _text(payload.get("content") or choice.get("text"))
        reasoning = _text(payload.get("reasoning_content") or payload.get("reasoning"))
        calls, logprobs = (
            tuple(map(self._call, payload.get("tool_calls") or ())),
            _logprobs(choice.get("logprobs") or {}),
        )
        logprobs = tuple(replace(each, top=each.top[: self._top_logprobs]) for each in logprobs)
        return (
            Delta(0, text, logprobs, reasoning=reasoning, calls=calls)
            if text or reasoning or calls or logprobs
            else None
        )

    def _call(self, fragment: Body) -> ToolCall:
        function, server_index = fragment.get("function") or {}, fragment.get("index")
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


def _logprob(token: object, value: Any, top: Iterable[tuple[object, Any]]) -> TokenLogprob:
    def number(value: Any) -> float:
        return _NO_LOGPROB if value is None else value + 0.0  # Unlike `float`, this refuses a string.

    return TokenLogprob(_text(token), number(value), tuple((_text(each), number(logprob)) for each, logprob in top))


def _logprobs(payload: Body) -> tuple[TokenLogprob, ...]:
    if "content" in payload:
        return tuple(
            _logprob(
                each["token"], each["logprob"], ((t["token"], t["logprob"]) for t in each.get("top_logprobs") or ())
            )
            for each in payload["content"] or ()
        )
    tokens = payload.get("tokens") or []
    rows: Any = zip(
        tokens, payload.get("token_logprobs") or [], payload.get("top_logprobs") or [{}] * len(tokens), strict=True
    )
    return tuple(_logprob(token, logprob, (top or {}).items()) for token, logprob, top in rows)

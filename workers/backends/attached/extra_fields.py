"""Collects the fields of an attached server's answer that Slackwater does not know, for the client."""

from typing import Any

import msgspec

from slackwater.core.extra_fields import ExtraFields, Fields
from slackwater.workers.backends.attached.upstream import ServerError

MAX_BYTES, MAX_DEPTH = 32 << 20, 32
"""The limits for one choice."""

# Slackwater writes these itself. The last three describe the server's own state.
_RESPONSE = frozenset(
    [
        *("id", "object", "created", "model", "choices", "usage", "timings", "service_tier", "error"),
        *("response", "tool_calls", "kv_transfer_params", "ec_transfer_params", "__verbose"),
    ]
)
_CHOICE = frozenset(("index", "delta", "message", "text", "finish_reason"))
_MESSAGE = frozenset(("role", "content", "reasoning_content", "tool_calls"))
_USAGE = frozenset(("prompt_tokens", "completion_tokens", "total_tokens", "prompt_tokens_details"))
_FINISH_REASONS = (None, "stop", "length", "tool_calls")


class ExtraFieldsReader:
    """For one choice's stream. Fields wait for the next delta, so that an event with no token makes none."""

    def __init__(self, *, with_logprobs: bool) -> None:
        """`with_logprobs` passes `logprobs` on as the server wrote them, for those that `TokenLogprob` cannot hold."""
        self._choice_names = _CHOICE if with_logprobs else _CHOICE | {"logprobs"}
        self._pending: ExtraFields | None = None
        self._response: Fields = {}
        self._last = ExtraFields()
        self._size = 0

    def read(self, event: Fields, choice: Fields, message: Fields) -> None:
        """Raises `ValueError` or `OverflowError` for a value that could not be stored."""
        response = _others(event, _RESPONSE)
        if response:  # Some servers repeat a field, such as `system_fingerprint`, in every event.
            response = {name: value for name, value in response.items() if self._response.get(name) != value}
            self._response |= response
        of_choice, of_message = _others(choice, self._choice_names), _others(message, _MESSAGE)
        if reason := choice.get("finish_reason"):
            # What explains the finish reason, such as `stop_reason`, goes with it in the last delta.
            scalars = [name for name, value in of_choice.items() if not isinstance(value, list | dict)]
            self._last.choice.update({name: of_choice.pop(name) for name in scalars})
            if reason not in _FINISH_REASONS:
                self._last.choice["finish_reason"] = reason
        if timings := event.get("timings"):
            self._last.response["timings"] = timings
        if usage := event.get("usage"):
            self._last.usage.update(_others(usage, _USAGE))
            if details := _others(usage.get("prompt_tokens_details") or {}, frozenset(("cached_tokens",))):
                self._last.usage["prompt_tokens_details"] = details
        if response or of_choice or of_message:
            self._add(ExtraFields(response, of_choice, of_message))

    def take(self) -> ExtraFields | None:
        pending, self._pending = self._pending, None
        return pending

    def take_last(self) -> ExtraFields | None:
        if self._last:
            self._add(self._last)
        return self.take()

    def _add(self, extra: ExtraFields) -> None:
        for fields in (extra.response, extra.choice, extra.message, extra.usage):
            _check_depth(fields, MAX_DEPTH)
        self._size += len(msgspec.msgpack.encode(extra))
        if self._size > MAX_BYTES:
            raise ServerError(f"more than {MAX_BYTES >> 20} MB of fields beside the answer")
        if self._pending is None:
            self._pending = extra
        else:
            self._pending.extend(extra)


def _others(fields: Fields, known: frozenset[str]) -> Fields:
    return {name: value for name, value in fields.items() if name not in known and value is not None}


def _check_depth(value: dict[str, Any] | list[Any], left: int) -> None:
    if not left:
        raise ValueError("nested too deeply")
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _check_depth(inner, left - 1)

"""Picks out what an attached server may be sent of a client's request. The worker adapts it to the kind of server."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from slackwater.core.errors import Kind
from slackwater.core.requests import Forwarded
from slackwater.protocol.common.field_errors import FieldPath, field_error
from slackwater.protocol.common.limits import MB

MAX_FIELDS, MAX_BYTES = 128, MB

# Slackwater acts on these itself, or carries them in the request's own types.
_NOT_FORWARDED = frozenset(
    [
        *("model", "messages", "prompt", "image", "n", "max_tokens", "max_completion_tokens"),
        *("logprobs", "top_logprobs", "stream", "stream_options"),
        *("options", "rejectIfBusy", "queueRequest", "prompt_cache_key", "service_tier", "tags"),
        *("requests", "external_reference", "webhook_url", "webhook_secret"),
    ]
)
_PART_OF_THE_PROMPT = ("tools", "response_format", "chat_template_kwargs")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")


def forwarded_fields(body: Mapping[str, Any], *handled: str) -> dict[str, Any]:
    """`handled` names further fields that the route carries in the request's own types. Null means not set."""
    return {
        name: value
        for name, value in body.items()
        if name not in _NOT_FORWARDED and value is not None and name not in handled
    }


def check_size(forwarded: Forwarded, at: FieldPath) -> None:
    """The body's own limits bound the nesting of these fields, and the size of those that are part of the prompt."""
    if len(forwarded.fields) > MAX_FIELDS:
        raise field_error(at, f"has more than {MAX_FIELDS} fields to forward; send fewer", Kind.TOO_LARGE)
    size = 0
    for name, value in forwarded.fields.items():
        size += 0 if name in _PART_OF_THE_PROMPT else len(name) + len(msgspec.json.encode(value))
        if size > MAX_BYTES:
            problem = f"takes the fields to forward past {MAX_BYTES // MB} MB; make it smaller"
            raise field_error((*at, name), problem, Kind.TOO_LARGE)


def trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The request's W3C trace context. One that is malformed is left out, as that standard asks."""
    if not _TRACEPARENT.fullmatch(parent := headers.get("traceparent", "")):
        return {}
    state = headers.get("tracestate", "")
    return {"traceparent": parent} | ({"tracestate": state} if _TRACESTATE.fullmatch(state) else {})

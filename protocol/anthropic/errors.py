"""Each `Kind` of failure as Anthropic's status and body."""

from msgspec import Struct

from slackwater.core.errors import Failure, Kind
from slackwater.protocol.common.errors import OR_QUEUE_IT, openai_error

_STATUSES = {Kind.NO_CAPACITY: 529, Kind.UNAVAILABLE: 529}
"""Every other kind has the status that it has on OpenAI's routes."""
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# Agents shorten their history when an error starts with these words.
_TOO_LONG = "prompt is too long: "


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorBody(Struct, tag="error"):
    error: AnthropicError
    request_id: str | None = None


def anthropic_error(failure: Failure, request_id: str | None = None) -> tuple[int, AnthropicErrorBody]:
    status = _STATUSES.get(failure.kind) or openai_error(failure)[0]
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    message = failure.message.replace(OR_QUEUE_IT, "or send the request in a message batch")
    if failure.kind is Kind.CONTEXT_LENGTH_EXCEEDED:
        message = _TOO_LONG + message
    return status, AnthropicErrorBody(AnthropicError(kind, message), request_id)

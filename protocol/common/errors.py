"""Each `Kind` of failure as a status and a body, in both dialects."""

from typing import NamedTuple

from msgspec import Struct

from slackwater.core.errors import Failure, Kind

NO_ROUTE = 7000
OR_QUEUE_IT = "or queue the request instead, with ?queueRequest=true on ai/run"
"""The end of a 429's message, where a queued request would have been accepted."""
# Workers AI clients match on this text.
_NO_CAPACITY = "Capacity temporarily exceeded, please try again."


class _Codes(NamedTuple):
    workers_ai_status: int
    workers_ai_code: int
    openai_status: int
    openai_type: str
    openai_code: str | None


_CODES = {
    Kind.INVALID_REQUEST: _Codes(400, 5006, 400, "invalid_request_error", None),
    Kind.CONTEXT_LENGTH_EXCEEDED: _Codes(413, 5021, 400, "invalid_request_error", "context_length_exceeded"),
    Kind.TOO_LARGE: _Codes(413, 3006, 413, "invalid_request_error", "request_too_large"),
    Kind.UNAUTHORIZED: _Codes(401, 10000, 401, "invalid_request_error", "invalid_api_key"),
    Kind.FORBIDDEN: _Codes(403, 10000, 403, "invalid_request_error", "forbidden"),
    Kind.UNKNOWN_MODEL: _Codes(400, 5007, 404, "invalid_request_error", "model_not_found"),
    Kind.NOT_FOUND: _Codes(404, 5504, 404, "invalid_request_error", None),
    Kind.CONFLICT: _Codes(409, 5006, 409, "invalid_request_error", "conflict"),
    Kind.NO_CAPACITY: _Codes(429, 3040, 429, "rate_limit_error", "no_capacity"),
    Kind.RATE_LIMITED: _Codes(429, 3021, 429, "rate_limit_error", "rate_limit_exceeded"),
    Kind.OVER_QUOTA: _Codes(429, 3036, 429, "insufficient_quota", "insufficient_quota"),
    Kind.UNAVAILABLE: _Codes(503, 3040, 503, "server_error", "unavailable"),
    Kind.STORAGE_FULL: _Codes(507, 4007, 507, "server_error", "storage_full"),
    Kind.CANCELLED: _Codes(408, 3008, 408, "invalid_request_error", "cancelled"),
    Kind.EXPIRED: _Codes(408, 3007, 408, "invalid_request_error", "expired"),
    Kind.ENGINE_DIED: _Codes(500, 5001, 500, "server_error", "engine_died"),
    Kind.INTERNAL: _Codes(500, 4007, 500, "server_error", None),
}


class WorkersAIError(Struct):
    code: int
    message: str

    @classmethod
    def of(cls, failure: Failure) -> "WorkersAIError":
        message = _NO_CAPACITY if failure.kind is Kind.NO_CAPACITY else failure.message
        return cls(_CODES[failure.kind].workers_ai_code, message)


class ErrorEnvelope(Struct, kw_only=True):
    result: None = None
    success: bool = False
    errors: list[WorkersAIError]
    messages: list[str] = []


class OpenAIError(Struct):
    message: str
    type: str
    param: str | None
    code: str | None

    @classmethod
    def of(cls, failure: Failure) -> "OpenAIError":
        codes = _CODES[failure.kind]
        return cls(failure.message, codes.openai_type, failure.param, codes.openai_code)


class OpenAIErrorBody(Struct):
    error: OpenAIError


def workers_ai_error(failure: Failure) -> tuple[int, ErrorEnvelope]:
    error = WorkersAIError.of(failure)
    detail = [] if error.message == failure.message else [failure.message]
    return _CODES[failure.kind].workers_ai_status, ErrorEnvelope(errors=[error], messages=detail)


def openai_error(failure: Failure) -> tuple[int, OpenAIErrorBody]:
    return _CODES[failure.kind].openai_status, OpenAIErrorBody(OpenAIError.of(failure))

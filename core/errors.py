"""One tree of errors. Each dialect in `protocol` maps a `Kind` to its own status and code."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """These values are stored with failed items: add to them, never rename one."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    TOO_LARGE = "too_large"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    UNKNOWN_MODEL = "unknown_model"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    NO_CAPACITY = "no_capacity"
    RATE_LIMITED = "rate_limited"
    OVER_QUOTA = "over_quota"
    UNAVAILABLE = "unavailable"
    STORAGE_FULL = "storage_full"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    ENGINE_DIED = "engine_died"
    INTERNAL = "internal"


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as data: what is stored for a failed item and sent between processes."""

    kind: Kind
    message: str
    param: str | None = None


class SlackwaterError(Exception):
    """The message is one sentence for the user, naming the cause and the fix."""


class RequestError(SlackwaterError):
    """A request cannot be answered."""

    def __init__(self, kind: Kind, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message, param)

    @classmethod
    def of(cls, failure: Failure) -> "RequestError":
        return cls(failure.kind, failure.message, failure.param)


class RateLimited(RequestError):
    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(Kind.RATE_LIMITED, message)
        self.retry_after_s = retry_after_s


class StartupError(SlackwaterError):
    """A process cannot start as configured, and trying again will not help."""


class RankLost(SlackwaterError):
    """Another rank of this replica has died or frozen."""

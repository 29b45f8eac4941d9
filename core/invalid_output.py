"""The failure of an answer that breaks its schema. Unlike other failures, it is billed."""

from dataclasses import dataclass, field

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.results import Usage


@dataclass(frozen=True, slots=True)
class InvalidOutput(Failure):
    """It is stored and sent as a plain `Failure`, of a kind that release 73b6fa9 can read. The usage goes beside it."""

    usage: Usage = field(kw_only=True)


class InvalidOutputError(RequestError):
    def __init__(self, message: str, param: str, usage: Usage) -> None:
        super().__init__(Kind.INVALID_REQUEST, message, param)
        self.failure = InvalidOutput(Kind.INVALID_REQUEST, message, param, usage=usage)


def billed_usage(failure: Failure) -> Usage | None:
    return failure.usage if isinstance(failure, InvalidOutput) else None

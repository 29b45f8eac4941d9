"""Why a batch is not moving."""

from dataclasses import dataclass
from typing import Literal

from slackwater.core.units import local_time

Cause = Literal[
    "not_due",
    "over_budget",
    "paused",
    "outside_hours",
    "loading",
    "no_worker",
    "gate_closed",
    "live_traffic",
    "behind",
]
"""If several causes apply, a batch reports the one that comes first here."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Times are seconds since the epoch."""

    cause: Cause
    message: str
    """The cause, as a sentence."""
    remedy: str
    """What lifts the hold, as a sentence."""
    since: float
    until: float | None = None
    """When the hold ends by itself, if that is known."""


def describe_hold(message: str, remedy: str, since: float, until: float | None) -> str:
    """A hold as one line for a terminal."""
    return f"Held since {local_time(since)}{f', until {local_time(until)}' if until else ''}. {message} {remedy}"

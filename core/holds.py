"""Why a batch is not moving."""

from dataclasses import dataclass
from typing import Literal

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

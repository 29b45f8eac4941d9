"""When a batch runs, as its submit asks."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Schedule:
    priority: int = 0
    """Among its account's batches, the highest runs first."""
    not_before: float | None = None
    """In seconds since the epoch."""
    window_s: float | None = None
    """This long after the submit, its unfinished items expire."""


UNSCHEDULED = Schedule()

"""What a worker knows about one request to an attached server, and which of those must have the server to itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from slackwater.core.requests import Tier

_ISOLATION_SHARE = 0.1
"""The share of time for which requests run alone while others, which have not failed, wait for them."""


@dataclass(eq=False, slots=True)
class TrackedRequest:
    """The admission state of one request. `notify` is called when `running` changes."""

    tier: Tier
    account: str = ""
    notify: Callable[[], None] = lambda: None
    preemptible: bool = True
    resumable: bool = True
    """Whether the request keeps its generated tokens when it is preempted."""
    running: bool = False
    started_at: float = 0.0
    token_at: float | None = None
    """None until the first token of this run."""
    progress_at: float = 0.0
    beside_queued: bool = False
    """Another queued request was on the server during this run."""
    beside_live: bool = False
    held_back: bool = False
    """It has failed, and is not sent again until the cause is known."""
    faults: float = 0.0
    """How many of its failures were its own."""
    refusals: int = 0
    """How many times in a row the server refused it, and then answered a probe."""
    alone: bool = False
    """It runs only while no other queued request does."""

    @property
    def queued(self) -> bool:
        return self.tier is not Tier.SYNC

    @property
    def silent_since(self) -> float:
        return self.started_at if self.token_at is None else self.token_at


class Isolation:
    """Gives the server to one at a time of the requests that must run alone."""

    def __init__(self) -> None:
        self.request: TrackedRequest | None = None
        self._began_at = 0.0
        self._next_at = -math.inf

    def begin(self, suspects: list[TrackedRequest], now: float, *, others_wait: bool) -> None:
        """The likeliest cause goes first: the one with most faults, and then the last that was sent before a crash."""
        if self.request is None and suspects and (now >= self._next_at or not others_wait):
            self.request, self._began_at = max(suspects, key=lambda each: (each.faults, each.started_at)), now

    def end(self, request: TrackedRequest, now: float) -> None:
        if request is self.request:
            self.request, self._next_at = None, now + (now - self._began_at) * (1 / _ISOLATION_SHARE - 1)

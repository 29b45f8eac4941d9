"""Whose turn it is on the device: the one policy for priority, pausing and the minimum share."""

from enum import Enum, auto

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.scheduling.min_share import MinShare

MIN_SHARE_STEP = 2.0  # A step under `min_share` stalls live streams, so it lasts at most this many one-token steps.
EXPECT_LIVE_S = 60.0  # For this long after a live request, more of them are expected.
_QUEUE_GONE_S = 5.0  # A queue that is empty for less than this is only waiting for the worker's next claim.


class StepKind(Enum):
    SYNC = auto()
    """Has sync tokens, and perhaps piggybacked queued ones. It is never preempted."""
    QUEUED = auto()
    """Has only queued tokens. It is preempted between two segments when sync work or a pause arrives."""
    MIN_SHARE = auto()
    """Has only queued tokens, and goes ahead of sync work because the queue is owed its minimum share."""


class Policy:
    def __init__(self) -> None:
        self.controls = Controls()
        self._share = MinShare()
        self._empty_s = 0.0

    def next_step(self, *, has_sync: bool, has_queued: bool, others_have_sync: bool) -> StepKind | None:
        """None when nothing may run. `others_have_sync`: another engine on this device has sync work."""
        if has_queued and self.queue_is_starved and self._share.due:
            return StepKind.MIN_SHARE
        if has_sync:
            return StepKind.SYNC
        return StepKind.QUEUED if has_queued and self.queue_may_run(others_have_sync) else None

    def queue_may_run(self, others_have_sync: bool) -> bool:
        return not (self.controls.paused or others_have_sync)

    @property
    def queue_is_starved(self) -> bool:
        """Whether the queue has had less than `min_share` of the device for `max_wait_s`, and is not paused."""
        return self._share.starved and not self.controls.paused

    def record(self, kind: StepKind | None, elapsed_s: float, queued_s: float, *, had_queued: bool) -> None:
        """Account for a step, of which queued work had `queued_s`. With no `kind`, the engine waited for that long."""
        self._empty_s = 0.0 if had_queued else self._empty_s + elapsed_s
        if self._empty_s > _QUEUE_GONE_S:
            self._share = MinShare()
        elif had_queued and not self.controls.paused:
            self._share.record(self.controls, elapsed_s, queued_s, repaid=kind is StepKind.MIN_SHARE)


def preempts_queued_work(command: object) -> bool:
    """Whether a command from the worker is a sync request or a pause."""
    return getattr(command, "tier", None) is Tier.SYNC or (isinstance(command, Controls) and command.paused)

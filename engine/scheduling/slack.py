"""How long a sync step may take once queued tokens have been piggybacked on it."""

from slackwater.core.models import Controls

_MOST_SAVED = 0.5  # of a step's time alone, which bounds the longest gap between two live tokens
_MOST_OVERRUN = 8  # targets
_REPAID_PER_STEP = 0.25


class Slack:
    """`alone_s` is a step's predicted time with only its sync tokens."""

    def __init__(self) -> None:
        self._saved_s = 0.0
        self._overrun_s = 0.0  # by how much the latest steps have really passed the target, in all

    def limit_s(self, controls: Controls, alone_s: float, *, may_use_saved: bool) -> float:
        within_slack = alone_s * (1 + controls.slack) + (self._saved_s if may_use_saved and controls.slack else 0)
        if controls.token_target_ms is None:
            return within_slack
        return max(within_slack, controls.token_target_ms / 1000 - _REPAID_PER_STEP * self._overrun_s)

    def save(self, controls: Controls, alone_s: float, step_s: float) -> None:
        """Keep what a step left of its slack, for a later one."""
        self._saved_s = max(0, min(self._saved_s + alone_s * (1 + controls.slack) - step_s, _MOST_SAVED * alone_s))

    def forget_saved(self) -> None:
        self._saved_s = 0.0

    def record(self, controls: Controls, sync_step_s: float | None) -> None:
        """Correct the target by a sync step's measured time, which has the host's part too. None is any other time."""
        if sync_step_s is None or controls.token_target_ms is None:
            self._overrun_s = 0.0
        else:
            target_s = controls.token_target_ms / 1000
            self._overrun_s = max(0, min(self._overrun_s + sync_step_s - target_s, _MOST_OVERRUN * target_s))

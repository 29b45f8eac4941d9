"""How long a sync step may take once queued tokens have been piggybacked on it."""

from slackwater.core.models import Controls

_MOST_SAVED = 0.5  # of a step's time alone, which bounds the longest gap between two live tokens
_MOST_OVER_TARGET = 8  # targets
_MOST_OVER_SLACK = 1  # steps, either way. Below zero it only keeps noise from counting as an excess.
_REPAID_PER_STEP = 0.25
_PACE_RATE = 0.2


class Slack:
    """`alone_s` is a step's predicted time with only its sync tokens.

    Predictions choose the tokens. When steps then really take longer than allowed, later ones make up the excess.
    """

    def __init__(self) -> None:
        self._saved_s = 0.0
        self._over_slack_s = self._over_target_s = 0.0
        self._pace: float | None = None  # a step's real time with no queued tokens, over the cost table's

    def limit_s(self, controls: Controls, alone_s: float, *, may_use_saved: bool) -> float:
        saved_s = self._saved_s if may_use_saved and controls.slack else 0
        within_slack = self._allowed_s(controls, alone_s) + saved_s
        if controls.token_target_ms is None:
            return within_slack
        return max(within_slack, controls.token_target_ms / 1000 - _REPAID_PER_STEP * self._over_target_s)

    def save(self, controls: Controls, alone_s: float, step_s: float) -> None:
        """Keep what a step left of its slack, for a later one."""
        self._saved_s = max(0, min(self._saved_s + self._allowed_s(controls, alone_s) - step_s, _MOST_SAVED * alone_s))

    def forget_saved(self) -> None:
        self._saved_s = 0.0

    def record_against_target(self, controls: Controls, sync_step_s: float | None) -> None:
        """None means that no live request is running."""
        if sync_step_s is None or controls.token_target_ms is None:
            self._over_target_s = 0.0
        else:
            target_s = controls.token_target_ms / 1000
            self._over_target_s = max(
                0, min(self._over_target_s + sync_step_s - target_s, _MOST_OVER_TARGET * target_s)
            )

    def record_against_slack(self, controls: Controls, step_s: float, table_s: float, *, piggybacked: bool) -> None:
        """For a step of live decodes. `table_s` is the cost table's time for those alone."""
        if not piggybacked:
            pace = self._pace or step_s / table_s
            self._pace = pace + _PACE_RATE * (min(step_s / table_s, 2 * pace) - pace)
        if self._pace:
            alone_s = self._pace * table_s
            over_s, most_s = self._over_slack_s + step_s - alone_s * (1 + controls.slack), _MOST_OVER_SLACK * alone_s
            self._over_slack_s = max(-most_s, min(over_s, most_s))

    def _allowed_s(self, controls: Controls, alone_s: float) -> float:
        return alone_s * (1 + controls.slack) - _REPAID_PER_STEP * max(self._over_slack_s, 0)

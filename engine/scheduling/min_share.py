"""The one exception to strict priority: a queue that has long had less than `min_share` of the device gets it."""

from slackwater.core.models import Controls


class MinShare:
    def __init__(self) -> None:
        self._deficit_s = 0.0  # device time by which the queue trails its share, not counting the repaid time
        self._deficit_age_s = 0.0  # how long there has been a deficit
        self._owed_s = 0.0  # device time still to be repaid, since the queue became starved
        self.starved = False

    @property
    def due(self) -> bool:
        """Whether the next step belongs to queued work."""
        return self.starved and self._owed_s > 0

    def record(self, controls: Controls, elapsed_s: float, queued_s: float, *, repaid: bool) -> None:
        """Queued work wanted the device for `elapsed_s` and had it for `queued_s`.

        Time that was `repaid` under this rule leaves the deficit as it is: the queue stays starved until sync traffic
        itself leaves it its share.
        """
        share_s = controls.min_share * elapsed_s
        deficit_s = self._deficit_s + share_s - (0 if repaid else queued_s)
        self._deficit_s = max(0, min(deficit_s, controls.min_share * controls.max_wait_s + share_s))
        self._deficit_age_s = self._deficit_age_s + elapsed_s if self._deficit_s else 0
        self.starved = self._deficit_s > 0 and self._deficit_age_s >= controls.max_wait_s
        self._owed_s = self._owed_s + share_s - queued_s if self.starved else 0

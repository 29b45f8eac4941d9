"""The one exception to strict priority: a queue that has long had less than `min_share` of the device gets it."""

from slackwater.core.models import Controls


class MinShare:
    def __init__(self) -> None:
        self._behind_s = 0.0  # device time by which the queue, unaided, trails its share
        self._behind_for_s = 0.0
        self._owed_s = 0.0
        self.starved = False

    @property
    def due(self) -> bool:
        """Whether the next step belongs to queued work."""
        return self.starved and self._owed_s > 0

    def record(self, controls: Controls, elapsed_s: float, queued_s: float, forced: bool) -> None:
        """Queued work wanted the device for `elapsed_s` and had it for `queued_s`, in a step that was `due` or not."""
        share_s = controls.min_share * elapsed_s
        behind_s = self._behind_s + share_s - (0 if forced else queued_s)
        self._behind_s = max(0, min(behind_s, controls.min_share * controls.max_wait_s + share_s))
        self._behind_for_s = self._behind_for_s + elapsed_s if self._behind_s else 0
        self.starved = self._behind_s > 0 and self._behind_for_s >= controls.max_wait_s
        self._owed_s = self._owed_s + share_s - queued_s if self.starved else 0

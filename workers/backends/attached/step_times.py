"""How the time between a stream's tokens grows with the number of requests that share the server."""

import math
from dataclasses import dataclass

import numpy as np

from slackwater.core.activity import TargetEstimate

_HISTORY_S, _RECENT_S = 10.0, 0.4
_MIN_STEPS = 8
_SHORT_STEP, _SHORT_STEP_S = 1.25, 0.02
"""A step is short if it takes at most this multiple of the shortest step, or at most this many seconds."""
_NOISE = 0.3
"""The share by which step times vary when the server has no other traffic."""


@dataclass(slots=True)
class _DecayingSums:
    """Sums over the server's steps, with exponential decay. `weighted` sums a value that is given for each step."""

    seconds: float = 0.0
    steps: float = 0.0
    weighted: float = 0.0

    def add(self, seconds: float, steps: float, value: float, memory_s: float) -> None:
        kept = math.exp(-seconds / memory_s)
        self.seconds, self.steps = self.seconds * kept + seconds, self.steps * kept + steps
        self.weighted = self.weighted * kept + value * steps


class StepTimes:
    def __init__(self) -> None:
        self._by_batch_size: dict[int, _DecayingSums] = {}
        """Buckets of 1 request, 2, up to 4, up to 8 and so on. `weighted` sums the exact number of requests."""
        self._recent = _DecayingSums()
        """The latest steps. `weighted` sums the step time that was predicted."""
        self._live_steps = _DecayingSums()
        """Steps beside live traffic, with the delays of its own prefills. `weighted` sums the predicted step time."""

    def record(self, requests: int, seconds: float, tokens: int) -> None:
        """One stream took `seconds` for `tokens`. All `requests` streams report, so each counts for part of a step."""
        sums = self._by_batch_size.setdefault((requests - 1).bit_length(), _DecayingSums())
        if sums.steps >= _MIN_STEPS:
            self._recent.add(seconds / requests, tokens / requests, self.predict_s(requests), _RECENT_S)
        sums.add(seconds / requests, tokens / requests, requests, _HISTORY_S)

    def record_live(self, requests: int, seconds: float, tokens: int) -> None:
        """Like `record`, for tokens that came beside live traffic and that no queued prefill delayed."""
        if predicted_s := self.predict_s(requests):
            self._live_steps.add(seconds / requests, tokens / requests, predicted_s, _HISTORY_S)

    def predict_s(self, requests: int) -> float:
        """Zero while nothing has been measured."""
        sizes, gaps = self._curve()
        return float(np.interp(requests, sizes, gaps)) if sizes else 0.0

    def max_piggybacked(self, live: int, slack: float) -> int:
        """How many requests can join `live` ones and slow them by at most `slack`. It never extrapolates."""
        requests, gaps = self._curve()
        if not slack or not requests or round(requests[0]) > live:
            return 0
        more = np.arange(live, round(requests[-1]) + 1)
        expected = np.interp(more, requests, gaps)
        return int((expected[1:] <= expected[:1] * (1 + slack)).sum())

    def max_within_target(self, live: int, target_s: float) -> int:
        """How many requests can join `live` ones and keep their time per token within `target_s`.

        Live traffic that never stops leaves no other time to measure larger batches. So this goes up to twice the
        largest one measured, on the assumption that a step's time then grows in proportion to its requests.
        """
        requests, gaps = self._curve()
        if not requests:
            return 1
        more = np.arange(live + 1, 2 * round(requests[-1]) + 1)
        expected = np.interp(more, requests, gaps) * np.maximum(more / requests[-1], 1)
        return int((expected + self._live_delay_s() <= target_s).sum())

    def target_estimates(self, live: int, room: int, slack: float) -> tuple[TargetEstimate, ...]:
        """One for `slack`, and one for each larger batch that was measured. They count output tokens alone."""
        requests, _ = self._curve()
        if not requests or round(requests[0]) > live:
            return ()
        by_slack = min(self.max_piggybacked(live, slack), room)
        counts = {by_slack, *(min(round(size) - live, room) for size in requests)}
        token_s = {count: self.predict_s(live + count) + self._live_delay_s() for count in sorted(counts)}
        return tuple(
            TargetEstimate(1000 * seconds, count / seconds) for count, seconds in token_s.items() if count >= by_slack
        )

    def max_with_short_steps(self) -> int:
        """How many requests keep a step nearly as short as it can be. If all seen so far do, twice as many."""
        requests, gaps = self._curve()
        if not requests:
            return 1
        longest_s = max(gaps[0] * _SHORT_STEP, _SHORT_STEP_S)
        if gaps[-1] <= longest_s:
            return 2 * round(requests[-1])
        return int((np.interp(np.arange(1, requests[-1] + 1), requests, gaps) <= longest_s).sum())

    def take_slowdown(self, slack: float) -> bool:
        """Whether tokens have just come later than our own requests explain."""
        recent = self._recent
        if slowed := recent.seconds > _RECENT_S / 2 and recent.seconds > recent.weighted * (1 + _NOISE + slack):
            self._recent = _DecayingSums()
        return slowed

    def _live_delay_s(self) -> float:
        """What live requests' own prefills add to each live token, on average."""
        sums = self._live_steps
        return max(sums.seconds - sums.weighted, 0) / sums.steps if sums.steps >= _MIN_STEPS else 0.0

    def _curve(self) -> tuple[list[float], list[float]]:
        """Batch sizes and their step times, adjusted so that a larger batch is never faster."""
        requests: list[float] = []
        gaps: list[float] = []
        for _, sums in sorted(self._by_batch_size.items()):
            if sums.steps >= _MIN_STEPS:
                requests.append(sums.weighted / sums.steps)
                gaps.append(max([sums.seconds / sums.steps, *gaps[-1:]]))
        return requests, gaps

"""How the time between a stream's tokens grows with the number of requests that share the server."""

import math
from dataclasses import dataclass

import numpy as np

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

    def record(self, requests: int, seconds: float, tokens: int) -> None:
        """One stream took `seconds` for `tokens`. All `requests` streams report, so each counts for part of a step."""
        sums = self._by_batch_size.setdefault((requests - 1).bit_length(), _DecayingSums())
        if sums.steps >= _MIN_STEPS:
            self._recent.add(seconds / requests, tokens / requests, self._gap_s(requests), _RECENT_S)
        sums.add(seconds / requests, tokens / requests, requests, _HISTORY_S)

    def max_piggybacked(self, live: int, slack: float) -> int:
        """How many requests can join `live` ones and slow them by at most `slack`. It never extrapolates."""
        requests, gaps = self._curve()
        if not slack or not requests or round(requests[0]) > live:
            return 0
        more = np.arange(live, round(requests[-1]) + 1)
        expected = np.interp(more, requests, gaps)
        return int((expected[1:] <= expected[:1] * (1 + slack)).sum())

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

    def _gap_s(self, requests: int) -> float:
        return float(np.interp(requests, *self._curve()))

    def _curve(self) -> tuple[list[float], list[float]]:
        """Batch sizes and their step times, adjusted so that a larger batch is never faster."""
        requests: list[float] = []
        gaps: list[float] = []
        for _, sums in sorted(self._by_batch_size.items()):
            if sums.steps >= _MIN_STEPS:
                requests.append(sums.weighted / sums.steps)
                gaps.append(max([sums.seconds / sums.steps, *gaps[-1:]]))
        return requests, gaps

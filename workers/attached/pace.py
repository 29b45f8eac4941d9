"""How the time between a stream's tokens grows with the number of requests that share the server."""

import math
from dataclasses import dataclass

import numpy as np

_REMEMBERED_S, _RECENT_S = 10.0, 0.4
_ENOUGH_STEPS = 8
_SHORT_STEP, _SHORT_STEP_S = 1.25, 0.02
"""Times the shortest step; and what is short whatever that is."""
_NOISE = 0.3
"""By how much a server's pace strays with nobody else there."""


@dataclass(slots=True)
class _Sums:
    """Over the steps of the server. Older ones fade."""

    seconds: float = 0.0
    steps: float = 0.0
    weighted: float = 0.0

    def add(self, seconds: float, steps: float, value: float, memory_s: float) -> None:
        kept = math.exp(-seconds / memory_s)
        self.seconds, self.steps = self.seconds * kept + seconds, self.steps * kept + steps
        self.weighted = self.weighted * kept + value * steps


class Pace:
    def __init__(self) -> None:
        self._usual: dict[int, _Sums] = {}
        """For 1 request, 2, up to 4, up to 8 and so on. The value is the number of requests."""
        self._recent = _Sums()
        """The value is the gap that was expected."""

    def record(self, requests: int, seconds: float, tokens: int) -> None:
        """One stream took so long for so many tokens. Every stream reports, so each counts for its part of a step."""
        usual = self._usual.setdefault((requests - 1).bit_length(), _Sums())
        if usual.steps >= _ENOUGH_STEPS:
            self._recent.add(seconds / requests, tokens / requests, self._gap_s(requests), _RECENT_S)
        usual.add(seconds / requests, tokens / requests, requests, _REMEMBERED_S)

    def riders(self, live: int, slack: float) -> int:
        """How many requests can join `live` ones and slow them by at most `slack`, among those it has seen."""
        requests, gaps = self._curve()
        if not slack or not requests or round(requests[0]) > live:
            return 0
        more = np.arange(live, round(requests[-1]) + 1)
        expected = np.interp(more, requests, gaps)
        return int((expected[1:] <= expected[:1] * (1 + slack)).sum())

    def most_with_short_steps(self) -> int:
        """How many requests keep a step nearly as short as it can be. Past what it has seen, it tries twice as many."""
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
            self._recent = _Sums()
        return slowed

    def _gap_s(self, requests: int) -> float:
        return float(np.interp(requests, *self._curve()))

    def _curve(self) -> tuple[list[float], list[float]]:
        """More requests are never taken to be faster."""
        requests: list[float] = []
        gaps: list[float] = []
        for _, sums in sorted(self._usual.items()):
            if sums.steps >= _ENOUGH_STEPS:
                requests.append(sums.weighted / sums.steps)
                gaps.append(max([sums.seconds / sums.steps, *gaps[-1:]]))
        return requests, gaps

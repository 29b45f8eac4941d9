"""Estimates how many requests an attached server is running for clients that bypass Slackwater."""

import math
from collections import deque
from itertools import takewhile

_MIN_WAIT_S, _MAX_WAIT_S = 2.0, 16.0
_MIN_LAG_S = 0.05
_COUNTER_LAG_S = 0.25
"""How long before or after the server counts a request as finished we may see it end."""


class DirectTraffic:
    def __init__(self, lag_s: float, *, follows_steps: bool) -> None:
        """The gauges may trail our own requests by `lag_s`. With `follows_steps`, they never trail by over a step."""
        self._lag_s, self._follows_steps = lag_s, follows_steps
        self.step_began_at = -math.inf
        """When the latest step began that gave one of our requests a token."""
        self.requests = 0
        self._ours = deque([(0.0, 0, 0)])
        """Our own requests over time: a time, how many were open from then, and how many of those were decoding."""
        self._wait_s, self._suspected_until = _MIN_WAIT_S, -math.inf

    def note_ours(self, now: float, opened: int, decoding: int) -> None:
        if self._ours[-1][1:] != (opened, decoding):
            self._ours.append((now, opened, decoding))

    def read_gauges(self, asked_at: float, requests: int) -> None:
        """Subtract our own requests from the gauges' count.

        The gauges lag, so our part is known only within bounds. The estimate moves only as far as those force it.
        """
        self._forget(asked_at)
        least = requests - max(opened for _, opened, _ in self._ours)
        most = requests - min(decoding for _, _, decoding in self._ours)
        self.requests = max(min(self.requests, most), least, 0)

    def read_slowdown(self, now: float, slowed: bool) -> None:
        """With no gauges, a slowdown counts as one direct request for a while, and for longer if it soon recurs."""
        self._forget(now)
        if slowed and now >= self._suspected_until:
            again = now - self._suspected_until < _MIN_WAIT_S
            self._wait_s = min(2 * self._wait_s, _MAX_WAIT_S) if again else _MIN_WAIT_S
            self._suspected_until = now + self._wait_s
        self.requests = int(now < self._suspected_until)

    def _forget(self, now: float) -> None:
        known_until = now - self._lag_s
        if self._follows_steps:
            known_until = max(known_until, min(self.step_began_at, now - _MIN_LAG_S))
        while len(self._ours) > 1 and self._ours[1][0] <= known_until:
            self._ours.popleft()


class DirectFinishes:
    """Notices from the server's count of finished requests that some were not ours.

    While the queue fills the server, a few of its requests are always on their way there, and hide as many direct ones
    from the gauges. In the count, those add up.
    """

    def __init__(self) -> None:
        self._ours = 0
        self._ended_at: deque[float] = deque(maxlen=10_000)
        """When the latest of `_ours` ended."""
        self._readings: deque[tuple[float, int, int]] = deque()
        """When the count came, the count, and the most of it that can be other clients' requests."""
        self._most_others = math.inf

    def note_end(self, now: float) -> None:
        self._ours += 1
        self._ended_at.append(now)

    def read(self, asked_at: float, now: float, finished: int) -> bool:
        """Whether a direct request has certainly finished since this was last true."""
        self._readings.append((now, finished, finished - self._ended_by(asked_at - _COUNTER_LAG_S)))
        seen = False
        while self._readings[0][0] + _COUNTER_LAG_S <= now:
            came_at, count, most_others = self._readings.popleft()
            seen |= (grew := count - self._ended_by(came_at + _COUNTER_LAG_S) > self._most_others)
            # The server does not count the requests that we abort, and a restart clears its count.
            self._most_others = most_others if grew else min(self._most_others, most_others)
        return seen

    def _ended_by(self, at: float) -> int:
        return self._ours - sum(1 for _ in takewhile(lambda ended_at: ended_at > at, reversed(self._ended_at)))

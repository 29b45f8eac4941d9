"""Estimates how many requests an attached server is running for clients that bypass Slackwater."""

from collections import deque

_MIN_WAIT_S, _MAX_WAIT_S = 2.0, 16.0


class DirectTraffic:
    def __init__(self, lag_s: float) -> None:
        """`lag_s` is how far the server's gauges may trail our own requests."""
        self._lag_s = lag_s
        self.requests = 0
        self._ours = deque([(0.0, 0, 0)])
        """Our own requests over time: a time, how many were open from then, and how many of those were decoding."""
        self._wait_s, self._suspected_until = _MIN_WAIT_S, -float("inf")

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
        while len(self._ours) > 1 and self._ours[1][0] <= now - self._lag_s:
            self._ours.popleft()

"""How many requests went straight to the server, past us."""

from collections import deque

_LEAST_WAIT_S, _MOST_WAIT_S = 2.0, 16.0


class DirectTraffic:
    def __init__(self, lag_s: float) -> None:
        """`lag_s` is how far the server's gauges may trail our own requests."""
        self._lag_s = lag_s
        self.requests = 0
        self._ours = deque([(0.0, 0, 0)])
        """Since when how many of our requests were open, and how many of those had been answered."""
        self._wait_s, self._suspected_until = _LEAST_WAIT_S, -float("inf")

    def note_ours(self, now: float, opened: int, answered: int) -> None:
        if self._ours[-1][1:] != (opened, answered):
            self._ours.append((now, opened, answered))

    def read_gauges(self, asked_at: float, requests: int) -> None:
        """The gauges count some number of ours between two bounds. The estimate moves only as far as those force it."""
        self._forget(asked_at)
        least = requests - max(opened for _, opened, _ in self._ours)
        most = requests - min(answered for _, _, answered in self._ours)
        self.requests = max(min(self.requests, most), least, 0)

    def read_pace(self, now: float, slowed: bool) -> None:
        """With no gauges, a slowdown stands for one request. Only running again shows whether it has gone."""
        self._forget(now)
        if slowed and now >= self._suspected_until:
            again = now - self._suspected_until < _LEAST_WAIT_S
            self._wait_s = min(2 * self._wait_s, _MOST_WAIT_S) if again else _LEAST_WAIT_S
            self._suspected_until = now + self._wait_s
        self.requests = int(now < self._suspected_until)

    def _forget(self, now: float) -> None:
        while len(self._ours) > 1 and self._ours[1][0] <= now - self._lag_s:
            self._ours.popleft()

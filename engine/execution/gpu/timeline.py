"""How long the device worked, by its own events, and how far the host may run ahead of it."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

AHEAD = 4
"""Pieces of a queued step that the device may hold at once. They are all that a sync arrival waits for."""


class Timeline:
    def __init__(self, cuda: Any) -> None:
        self.busy_s = 0.0
        """Of the spans that are known to have ended."""
        self._cuda = cuda
        self._spans: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def span(self) -> Iterator[None]:
        start, end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._spans.append((start, end))

    def wait(self, leaving: int = 0) -> None:
        while len(self._spans) > leaving:
            start, end = self._spans.popleft()
            end.synchronize()
            self.busy_s += start.elapsed_time(end) / 1000

    def at_once(self, pieces: Generator[None, None, T]) -> T:
        with self.span():
            return exhaust(pieces)

    def paced(self, pieces: Generator[None, None, T]) -> Generator[None, None, T]:
        """Yields just before it launches a piece, when giving way costs the least."""
        while True:
            with self.span():
                try:
                    next(pieces)
                except StopIteration as done:
                    result: T = done.value
                    return result
            self.wait(AHEAD - 1)
            yield


def exhaust(pieces: Generator[Any, None, T]) -> T:
    try:
        while True:
            next(pieces)
    except StopIteration as done:
        result: T = done.value
        return result

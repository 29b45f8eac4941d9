"""How a backend tells the worker what an aborted request had used. A generator that is closed cannot yield that."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from slackwater.core.results import Usage

_current: ContextVar["PartialUsage | None"] = ContextVar("partial_usage", default=None)


class PartialUsage:
    """One live call's. It reaches the backend through the context, so a backend that wraps another need not know."""

    def __init__(self) -> None:
        self._read: Callable[[], Awaitable[Usage]] | None = None

    def make_current(self) -> None:
        """For this task, and for the tasks that it starts from now on."""
        _current.set(self)

    async def read(self) -> Usage:
        """Call it once, after the backend's generator is closed. A request that had not begun has used nothing."""
        return await self._read() if self._read else Usage()

    @staticmethod
    def provide(read: Callable[[], Awaitable[Usage]]) -> bool:
        """A backend calls this as it begins a request. Returns False if nobody will ask, as for a batch item."""
        if current := _current.get():
            current._read = read
        return current is not None

"""Each account has threads of its own for each kind of work, so none ever waits for another account's."""

import asyncio
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar
from weakref import WeakValueDictionary

from anyio import CapacityLimiter, to_thread

T = TypeVar("T")

NO_ACCOUNT = ""
"""Stands for all callers without a key."""


class Pool(Enum):
    QUERY = auto()
    """Short calls to the store."""
    PARSE = auto()
    """Live requests, which must not wait behind threads that are blocked on a database that is down."""
    LARGE_PARSE = auto()
    """The same for large ones. While it is parsed, a body can take many times its size, outside the byte budget."""
    LIVE_RENDER = auto()
    SUBMIT = auto()
    UPLOAD = auto()
    DOWNLOAD = auto()


_THREADS = dict.fromkeys(Pool, 2) | {Pool.QUERY: 4, Pool.LARGE_PARSE: 1}


class AccountThreads:
    def __init__(self) -> None:
        self._turns: WeakValueDictionary[tuple[str, Pool], asyncio.Semaphore] = WeakValueDictionary()
        self._unlimited = CapacityLimiter(math.inf)

    def turn(self, account: str, pool: Pool) -> asyncio.Semaphore:
        return self._turns.setdefault((account, pool), asyncio.Semaphore(_THREADS[pool]))

    async def run_in_turn(self, work: Callable[[], T]) -> T:
        """The caller must hold a `turn`."""
        return await to_thread.run_sync(work, limiter=self._unlimited)

    async def run(self, account: str, pool: Pool, work: Callable[[], T]) -> T:
        async with self.turn(account, pool):
            return await self.run_in_turn(work)

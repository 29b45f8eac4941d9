"""How accounts share what a worker has only so much of: places for calls, an attached server's slots, and threads."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

OVERCOMMIT = 2
"""How many times a capacity may be in use while the accounts that are over their shares finish what they hold."""


class Shares:
    """What each account holds of one capacity.

    An account alone may take it all. Nothing is taken back from it: an account that is below an equal share is let in
    over the capacity instead, and those above theirs get no more until the total is under it again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held: Counter[str] = Counter()
        self.total = 0

    def has_room(self, account: str, amount: int = 1, *, keep_free: int = 0) -> bool:
        """`keep_free` is how much of the capacity only an account that holds nothing may take."""
        if self.total + amount <= self.capacity - keep_free:
            return True
        if self.total >= OVERCOMMIT * self.capacity:
            return False
        own = self.held[account]
        return not own or (own + amount) * len(self.held) <= self.capacity - keep_free

    def take(self, account: str, amount: int = 1) -> None:
        self.held[account] += amount
        self.total += amount

    def give_back(self, account: str, amount: int = 1) -> None:
        self.held[account] -= amount
        self.total -= amount
        if not self.held[account]:
            del self.held[account]


class FairSemaphore:
    """`Shares` that callers wait for. The account that holds the least goes first, and each one's calls go in order.

    A call starts as soon as one unit is free, whatever its amount, so that large calls leave nothing unused.
    """

    def __init__(self, capacity: int, expect_s: float = 0.0, clock: Callable[[], float] = time.monotonic) -> None:
        """For `expect_s` after an account's last call ends, one unit is kept free for its next."""
        self._shares = Shares(capacity)
        self._expect_s, self._clock = expect_s, clock
        self._expected_until: dict[str, float] = {}  # the accounts that hold nothing now, the latest to leave last
        self._waiting: dict[str, deque[tuple[asyncio.Future[None], int]]] = {}

    @asynccontextmanager
    async def hold(self, account: str, amount: int = 1) -> AsyncIterator[None]:
        await self.acquire(account, amount)
        try:
            yield
        finally:
            self.release(account, amount)

    async def acquire(self, account: str, amount: int = 1) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(account, deque()).append((turn, amount))
        self._start_waiting()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # Its turn came just before it was cancelled.
                self.release(account, amount)
            raise

    def release(self, account: str, amount: int = 1) -> None:
        self._shares.give_back(account, amount)
        if account not in self._shares.held:
            self._expected_until[account] = self._clock() + self._expect_s
        self._start_waiting()

    def _start_waiting(self) -> None:
        while self._waiting:
            account = min(self._waiting, key=self._shares.held.__getitem__)
            turn, amount = self._waiting[account][0]
            if not turn.cancelled():
                keep_free = int(next(reversed(self._expected_until.values()), 0.0) > self._clock())
                if not self._shares.has_room(account, keep_free=keep_free):
                    return
                self._shares.take(account, amount)
                self._expected_until.pop(account, None)
                turn.set_result(None)
            calls = self._waiting.pop(account)
            calls.popleft()
            if calls:  # It goes to the back, so that accounts that hold as much take turns.
                self._waiting[account] = calls


class FairThreads:
    """A pool in which one account's slow work takes `threads` threads at most, and leaves as many for the others."""

    def __init__(self, threads: int, name: str) -> None:
        self._semaphore = FairSemaphore(threads)
        self._pool = ThreadPoolExecutor(OVERCOMMIT * threads, name)

    async def run(self, account: str, work: Callable[[], T]) -> T:
        await self._semaphore.acquire(account)
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        # A thread cannot be cancelled, so it counts against its account until it ends, even if the caller has left.
        running.add_done_callback(lambda _: self._semaphore.release(account))
        return await asyncio.shield(running)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

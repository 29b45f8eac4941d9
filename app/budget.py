"""The bytes that a gateway holds for its requests: bodies, uploads, and responses that wait for their reader."""

import asyncio
import sys
from collections import Counter, deque
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from slackwater.core.errors import Kind, RequestError

SMALL_BYTES = 256 << 10
"""A reservation of at most this never waits behind a larger one."""
MAX_WAITING = 128
"""For each share. A connection that waits has up to 300 KB of its body in the server's own buffer."""
_NUMBER_BYTES = 32


class _Share(NamedTuple):
    """An account's bulk work is kept apart from its live requests, so that a submit never holds those up."""

    account: str
    bulk: bool


class _Waiter(NamedTuple):
    reservation: "Reservation"
    size: int
    granted: asyncio.Future[None]


class ByteBudget:
    """Shared by a dynamic threshold, as a switch shares its buffer: a share may hold half of what it leaves free.

    One share alone gets a third, the next a third of the rest, and so on, so a newcomer always finds room. Only the
    event loop's thread may use it.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self.largest = total * 2 // 5
        """A larger reservation counts as this much, so that whatever the other limits allow can run."""
        self._held: Counter[_Share] = Counter()
        self._waiting: dict[_Share, deque[_Waiter]] = {}

    def _fits(self, share: _Share, size: int, *, started: bool = False) -> bool:
        """A small request, or one that has `started`, may go further: until its share holds as much as is free."""
        held, left = self._held[share], self.total - self.used - size
        if left < (0 if size <= SMALL_BYTES else self.total // 16):
            return False
        return not held or (held + size) * (1 if started or size <= SMALL_BYTES else 2) <= left

    def _set(self, reservation: "Reservation", share: _Share, size: int) -> None:
        self._held[reservation._share] -= reservation.size
        self._held[share] += size
        self.used += size - reservation.size
        reservation._share, reservation.size = share, size

    def _wake(self) -> None:
        for share in sorted(self._waiting, key=self._held.__getitem__):
            waiters = self._waiting[share]
            while waiters and (waiters[0].granted.done() or self._fits(share, waiters[0].size)):
                reservation, size, granted = waiters.popleft()
                if not granted.done():
                    self._set(reservation, share, size)
                    granted.set_result(None)
            if not waiters:
                del self._waiting[share]


class Reservation:
    """One request's part of the budget. A request holds nothing while it waits, so requests cannot deadlock."""

    def __init__(self, budget: ByteBudget, account: str) -> None:
        self._budget = budget
        self._share = _Share(account, bulk=False)
        self.size = 0

    async def wait_for(self, size: int, *, bulk: bool = False, max_waiting: float = MAX_WAITING) -> None:
        """Give back what is held, and wait for `size` bytes. Raises a 429 if `max_waiting` others already wait."""
        budget = self._budget
        self.release()
        share, size = _Share(self._share.account, bulk and size > SMALL_BYTES), min(size, budget.largest)
        waiters = budget._waiting.get(share, ())
        if (size <= SMALL_BYTES or not waiters) and budget._fits(share, size):
            return budget._set(self, share, size)
        if len(waiters) >= max_waiting:
            raise self._no_room()
        granted = asyncio.get_running_loop().create_future()
        budget._waiting.setdefault(share, deque()).append(_Waiter(self, size, granted))
        try:
            await granted
        except asyncio.CancelledError:
            budget._wake()
            raise

    def resize(self, size: int) -> None:
        """Account for bytes that are already in memory. Raises a 429 if there is no room, so that they are dropped."""
        budget, before, size = self._budget, self.size, min(size, self._budget.largest)
        budget._set(self, self._share, 0)
        fits = size <= before or budget._fits(self._share, size, started=True)
        budget._set(self, self._share, size if fits else before)
        if not fits:
            raise self._no_room()
        if size < before:
            budget._wake()

    def release(self) -> None:
        if self.size:
            self.resize(0)

    def _no_room(self) -> RequestError:
        limit = f"its share of the gateway's {self._budget.total >> 20} MB (--buffer-mb)"
        return RequestError(
            Kind.NO_CAPACITY, f"This account's requests and unread responses hold {limit}; send fewer at once."
        )


def memory_of(value: Any, limit: int) -> int:
    """About how many bytes a parsed request takes. Counting stops once it is past `limit`."""
    total, stack = 0, [value]
    while stack and total <= limit:
        total += sys.getsizeof(value := stack.pop())
        if isinstance(value, str):
            continue
        if isinstance(value, dict):
            stack += value.values()
            total += sum(map(len, map(str, value)))
        elif isinstance(value, list | tuple):
            if len(value) > 100 and set(map(type, value)) <= {int, float}:
                total += _NUMBER_BYTES * len(value)
            else:
                stack += value
        elif isinstance(value, BaseModel):
            stack += (field for _, field in value)
        elif is_dataclass(value):
            stack += (getattr(value, field.name) for field in fields(value))
    return total

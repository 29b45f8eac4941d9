"""The worker's view of the staging buffer that it shares with its engine, and how accounts share its slots."""

import asyncio
import hashlib
import mmap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from slackwater.engine.messages import STAGING_SLOTS, StagingLayout
from slackwater.workers.shares import OVERCOMMIT, FairSemaphore

T = TypeVar("T")

SLOTS_PER_ACCOUNT = STAGING_SLOTS // OVERCOMMIT


@dataclass(slots=True)
class Slot:
    position: int
    """Where it starts in the staging buffer, in blocks."""
    memory: memoryview
    user: asyncio.Future[Any] | None = None

    async def lend_to(self, user: asyncio.Future[T]) -> T:
        """Wait for work that reads or writes the slot and cannot be cancelled.

        If the caller leaves, the slot stays taken until that work ends. Otherwise it could mix two accounts' blocks.
        """
        self.user = user
        return await asyncio.shield(user)

    @property
    def in_use(self) -> bool:
        return self.user is not None and not self.user.done()


class Staging:
    def __init__(self, layout: StagingLayout, model_digest: str) -> None:
        self.block_bytes, self.slot_blocks = layout.block_bytes, layout.slot_blocks
        self.format = hashlib.sha256(f"{model_digest} {layout.block_format}".encode()).hexdigest()
        with layout.path.open("r+b") as file:
            self.memory = memoryview(mmap.mmap(file.fileno(), 0))
        self._semaphore = FairSemaphore(SLOTS_PER_ACCOUNT)
        self._free = list(reversed(range(STAGING_SLOTS)))  # a stack, so that few slots are ever paged in

    @asynccontextmanager
    async def slot(self, account: str) -> AsyncIterator[Slot]:
        await self._semaphore.acquire(account)
        index, size = self._free.pop(), self.slot_blocks * self.block_bytes
        slot = Slot(index * self.slot_blocks, self.memory[index * size : (index + 1) * size])

        def release(_: object = None) -> None:
            self._free.append(index)
            self._semaphore.release(account)

        try:
            yield slot
        finally:
            if slot.user and slot.in_use:
                slot.user.add_done_callback(release)
            else:
                release()

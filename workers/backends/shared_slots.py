"""Shares an attached server's slots between accounts, as the native engine's scheduler shares its own."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext

from slackwater.core.models import Controls
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta
from slackwater.protocol.internal import TokenizerRequest
from slackwater.workers.backends.interface import Attached, BackendStatus
from slackwater.workers.shares import FairSemaphore

EXPECT_ACCOUNT_S = 60.0
"""How long a slot stays free for an account that has just called. A server cannot be made to give one up."""


class SharedSlots:
    """Implements `Attached`. A server answers in the order of arrival, so calls beyond its slots wait here instead."""

    def __init__(self, backend: Attached, server_slots: int) -> None:
        self.model, self.device, self.slots = backend.model, backend.device, backend.slots
        self._backend = backend
        self._slots = {tier: FairSemaphore(server_slots, EXPECT_ACCOUNT_S) for tier in (Tier.SYNC, Tier.FLEX)}

    @property
    def reachable(self) -> bool:
        return self._backend.reachable

    async def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        slots = self._slots.get(tier)  # Batch items were shared between accounts when they were claimed.
        async with (
            slots.hold(account, request.choices) if slots else nullcontext(),
            aclosing(self._backend.generate(request, tier, account, alone=alone)) as deltas,
        ):
            async for delta in deltas:
                yield delta

    async def tokenize(self, request: TokenizerRequest) -> str:
        """A server tokenizes outside its slots."""
        return await self._backend.tokenize(request)

    def apply_controls(self, controls: Controls) -> None:
        self._backend.apply_controls(controls)

    def status(self) -> BackendStatus:
        return self._backend.status()

    async def died(self) -> None:
        await self._backend.died()

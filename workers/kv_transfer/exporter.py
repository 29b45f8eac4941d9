"""A prefill replica's side of a transfer: it computes a prompt, and hands out its blocks by hash."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import GenerateRequest, Request, Sampling, Tier
from slackwater.core.results import Delta, Usage
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.messages import ExportBlocks, PrefillProgress
from slackwater.protocol.kv_transfer import BlocksCall, NixlLease
from slackwater.workers.backends.native.engine_client import EngineClient
from slackwater.workers.kv_transfer.nixl_agent import READ_S, NixlAgent, address_of
from slackwater.workers.kv_transfer.staging import Staging


class Exporter:
    """It keeps nothing for a transfer. Blocks wait in the prefix cache, and the decoder computes any that has gone."""

    def __init__(
        self,
        engine: EngineClient,
        ids: Iterator[int],
        staging: Staging,
        nixl: NixlAgent | None,
        vocab_size: int,
        context_length: int,
    ) -> None:
        self.format = staging.format
        self._engine, self._ids, self._staging, self._nixl = engine, ids, staging, nixl
        self._vocab_size, self._context_length = vocab_size, context_length
        self._leases: dict[bytes, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    async def prefill(self, request: Request, account: str) -> AsyncGenerator[Delta, None]:
        """Each delta's usage has the tokens that are computed so far. None of it is billed here."""
        tokens = request.token_ids if isinstance(request, GenerateRequest) else None
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise RequestError(Kind.INVALID_REQUEST, "A prefill call needs token ids that this model has.")
        if len(tokens) >= self._context_length:
            raise RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, "The prompt is longer than this replica's context.")
        prompt = GenerationRequest(next(self._ids), Tier.SYNC, account.encode(), tokens, len(tokens) + 1)
        prompt.sampling, prompt.for_export = Sampling(temperature=0), True
        outputs = self._engine.start(Tier.SYNC, prompt)
        try:
            while isinstance(output := await outputs.get(), PrefillProgress):
                yield Delta(usage=Usage(output.computed_tokens, output.cached_tokens))
            if isinstance(output, Failure):
                raise RequestError.of(output)
            yield Delta(usage=Usage(len(tokens), output.cached_tokens))
        finally:
            self._engine.abort(prompt.id)

    @asynccontextmanager
    async def export(self, call: BlocksCall) -> AsyncIterator[memoryview | NixlLease]:
        """As many of the call's leading blocks as are cached and fit in one slot, which may be none."""
        async with AsyncExitStack() as held:
            slot = await held.enter_async_context(self._staging.slot(call.account))
            command = ExportBlocks(next(self._ids), call.hashes[: self._staging.slot_blocks], slot.position)
            reply = await slot.lend_to(self._engine.ask(command.id, command))
            blocks = slot.memory[: (reply.blocks or 0) * self._staging.block_bytes]
            if not (call.nixl and self._nixl and blocks):
                yield blocks
                return
            lease = NixlLease(secrets.token_bytes(16), self._nixl.metadata, address_of(blocks), len(blocks))
            released = asyncio.Event()
            holding = asyncio.create_task(self._hold(self._nixl, lease.id, released, held.pop_all()))
            self._leases[lease.id] = released, holding
            yield lease

    def release(self, lease_id: bytes) -> bool:
        """False if the lease has expired, so that its slot may have held other blocks during the read."""
        if lease := self._leases.get(lease_id):
            lease[0].set()
        return lease is not None

    async def _hold(self, nixl: NixlAgent, lease_id: bytes, released: asyncio.Event, slot: AsyncExitStack) -> None:
        async with slot:
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(nixl.serve_until(released), 2 * READ_S)
            finally:
                del self._leases[lease_id]

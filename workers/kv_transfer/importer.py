"""A decode replica's side of a transfer: it fills its prefix cache with what a prefill replica computes."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import aiohttp

from slackwater.core.activity import TransferOutcome, Transfers
from slackwater.core.logs import request_id
from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import GenerateRequest, Request, Tier
from slackwater.core.settings import Settings
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.messages import EndImport, ImportBlocks, StartImport
from slackwater.protocol.internal import Call
from slackwater.workers.backends.interface import PrefillReplica
from slackwater.workers.backends.native.engine_client import EngineClient
from slackwater.workers.kv_transfer.nixl_agent import NixlAgent
from slackwater.workers.kv_transfer.prefill_client import PrefillClient, TransferError
from slackwater.workers.kv_transfer.staging import Staging

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Imported:
    """What a transfer brought, so that usage can tell it from a cache hit."""

    spans: list[range] = field(default_factory=list)
    """Positions in the prompt, in tokens."""
    cached_by_peer: int = 0
    """How many leading tokens the prefill replica found in its own prefix cache."""

    def cached_tokens(self, matched: int) -> int:
        """Of the `matched` leading tokens that the engine found cached, those not computed for this very request."""
        computed = (range(max(span.start, self.cached_by_peer), min(span.stop, matched)) for span in self.spans)
        return matched - sum(map(len, computed))


class Importer:
    def __init__(
        self, engine: EngineClient, ids: Iterator[int], staging: Staging, nixl: NixlAgent | None, settings: Settings
    ) -> None:
        self.transfers = Transfers()
        self._engine, self._ids, self._staging = engine, ids, staging
        self._min_tokens, self._timeout_s = settings.prefill_min_tokens, settings.prefill_timeout_s
        self._client = PrefillClient(staging, nixl)

    async def import_prompt(self, peer: PrefillReplica, tokens: list[int], account: str) -> Imported:
        """Import the blocks that the prefix cache lacks, if they are enough to be worth it.

        A transfer that fails raises nothing: the request computes whatever it does not find in the cache.
        """
        imported = Imported()
        if len(tokens) < self._min_tokens:
            return imported
        prompt = GenerationRequest(next(self._ids), Tier.SYNC, account.encode(), tokens, len(tokens) + 1)
        try:
            try:
                _, held, hashes = await asyncio.wait_for(
                    self._engine.ask(prompt.id, StartImport(prompt)), self._timeout_s
                )
            except TimeoutError:  # The request goes to the engine, whose watchdog then sees that it has work.
                return imported
            if held is not None and held < len(hashes) and len(tokens) - held * BLOCK_TOKENS >= self._min_tokens:
                await self._try_transfer(_Transfer(peer, account, prompt, hashes, held, imported))
        finally:
            self._engine.send(EndImport(prompt.id))
        return imported

    async def close(self) -> None:
        await self._client.close()

    async def _try_transfer(self, transfer: "_Transfer") -> None:
        began, cause = time.monotonic(), ""
        outcome: TransferOutcome = "abandoned"
        try:
            await self._transfer(transfer)
            outcome = "ok"
        except TimeoutError:
            outcome, cause = "late", f"no block arrived for {self._timeout_s:g} s"
        except TransferError as error:
            outcome, cause = error.outcome, str(error)
        except (aiohttp.ClientError, OSError) as error:
            outcome, cause = "failed", type(error).__name__
        finally:
            total = self.transfers
            outcomes = total.outcomes | {outcome: total.outcomes.get(outcome, 0) + 1}
            self.transfers = replace(total, outcomes=outcomes, seconds=total.seconds + time.monotonic() - began)
        if cause:
            message = "A transfer from the prefill replica at %s ended as %s (%s), so the prompt is computed here."
            log.warning(message, transfer.peer.url, outcome, cause)

    async def _transfer(self, transfer: "_Transfer") -> None:
        """Blocks are fetched while later ones are still being computed."""
        # With one token past the last block, a prefill replica that has every block cached computes none again.
        request = GenerateRequest(token_ids=transfer.prompt.prompt_token_ids[: len(transfer.hashes) * BLOCK_TOKENS + 1])
        call: Call[Request] = Call(request, Tier.SYNC, transfer.account, request_id=request_id.get())
        async with asyncio.timeout(self._timeout_s) as deadline, self._client.prefill(transfer.peer, call) as progress:
            while transfer.held < len(transfer.hashes):
                await progress.wait_for((transfer.held + 1) * BLOCK_TOKENS)
                transfer.imported.cached_by_peer = progress.usage.cached_tokens
                if await self._import_slot(transfer, progress.usage.prompt_tokens // BLOCK_TOKENS):
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)

    async def _import_slot(self, transfer: "_Transfer", computed_blocks: int) -> bool:
        start = transfer.held
        hashes = transfer.hashes[start : min(computed_blocks, start + self._staging.slot_blocks)]
        async with self._staging.slot(transfer.account) as slot:
            if (fetched := await self._client.fetch(transfer.peer, transfer.account, hashes, slot)) is None:
                return False
            total, size = self.transfers, fetched.blocks * self._staging.block_bytes
            self.transfers = replace(
                total,
                tokens=total.tokens + fetched.blocks * BLOCK_TOKENS,
                bytes=total.bytes + size,
                nixl_bytes=total.nixl_bytes + size * fetched.by_nixl,
            )
            transfer.imported.spans.append(range(start * BLOCK_TOKENS, (start + fetched.blocks) * BLOCK_TOKENS))
            command = ImportBlocks(transfer.prompt.id, fetched.blocks, slot.position)
            reply = await slot.lend_to(self._engine.ask(command.id, command))
        if reply.blocks is None:
            raise TransferError("no_room", "live requests need the KV cache")
        transfer.held = reply.blocks
        return True


@dataclass(slots=True)
class _Transfer:
    peer: PrefillReplica
    account: str
    prompt: GenerationRequest
    hashes: tuple[bytes, ...]
    """Of all the prompt's cacheable blocks. This replica's engine computed them, from the account's salt."""
    held: int
    """How many of those blocks the engine has."""
    imported: Imported

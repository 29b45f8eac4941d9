"""The engine's side of disaggregated prefill: between steps, it copies KV blocks to and from the staging buffer."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.messages import (
    EndImport,
    ExportBlocks,
    ImportBlocks,
    PrefillProgress,
    StartImport,
    TransferCommand,
    TransferReply,
)
from slackwater.engine.scheduling.scheduler import Scheduler

_COPY_SHARE = 0.15
"""While live requests run, copies take this share of the last step's time after each step, or one piece if more."""


class BlockCopier(Protocol):
    """Positions in the staging buffer are counted in blocks."""

    piece_blocks: int
    """How many blocks can be copied in a time that is short beside a step."""

    def copy_out(self, block_ids: list[int], position: int) -> None:
        """Raises `MemoryError` if the device has no room for the copy, as does `copy_in`."""

    def copy_in(self, block_ids: list[int], position: int) -> None:
        """It must run after every segment already launched, since a dropped step may still write to these blocks."""


class KVConnector:
    """Every command but `EndImport` gets one `TransferReply`. Until then, its part of the staging buffer is in use."""

    def __init__(
        self, scheduler: Scheduler, copier: BlockCopier, send: Callable[[TransferReply | PrefillProgress], None]
    ) -> None:
        self._scheduler = scheduler
        self._copier = copier
        self._send = send
        self._copies: deque[Iterator[None]] = deque()  # Each yields between two pieces.

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    @property
    def holds_blocks(self) -> bool:
        return bool(self._scheduler.imports)

    def apply(self, command: TransferCommand) -> None:
        imports = self._scheduler.imports
        match command:
            case StartImport(request):
                hashes = imports.start(request)
                self._send(TransferReply(request.id, imports.match_prefix(request.id), tuple(hashes)))
            case EndImport(import_id):
                imports.end(import_id)
            case ImportBlocks():
                self._copies.append(self._import(command))
            case ExportBlocks():
                self._copies.append(self._export(command))

    def copy(self, last_step_s: float) -> bool:
        """Copy at least one piece. Returns True if more remain and no live request waits, so no step should run yet."""
        has_live = any(not sequence.for_export for sequence in self._scheduler.sync)
        until = time.monotonic() + _COPY_SHARE * last_step_s * has_live
        while self._copies:
            try:
                next(self._copies[0])
            except StopIteration:
                self._copies.popleft()
            if time.monotonic() >= until:
                break
        return bool(self._copies) and not has_live

    def report_progress(self) -> None:
        """After a step: tell the worker how far each prompt has got that is computed for a decode replica."""
        for sequence in self._scheduler.sync:
            if sequence.for_export and sequence.computed >= BLOCK_TOKENS:
                cached_tokens = sequence.cached_tokens + sequence.uncounted_cache_hits
                self._send(PrefillProgress(sequence.id, sequence.computed, cached_tokens))

    def _import(self, command: ImportBlocks) -> Iterator[None]:
        imports, piece = self._scheduler.imports, self._copier.piece_blocks
        for done in range(0, command.count, piece):
            if done:
                yield
            write, written = partial(self._copier.copy_in, position=command.position + done), False
            with suppress(MemoryError):
                written = imports.extend(command.id, min(piece, command.count - done), write)
            if not written:
                imports.end(command.id)
                break
        self._send(TransferReply(command.id, imports.match_prefix(command.id)))

    def _export(self, command: ExportBlocks) -> Iterator[None]:
        """Blocks are looked up piece by piece, because a step in between may evict them."""
        piece, done = self._copier.piece_blocks, 0
        with suppress(MemoryError):
            while block_ids := self._scheduler.block_manager.find(command.hashes[done : done + piece]):
                self._copier.copy_out(block_ids, command.position + done)
                if (done := done + len(block_ids)) < len(command.hashes):
                    yield
        self._send(TransferReply(command.id, done))

"""Host memory that an engine shares with its worker, through which KV blocks leave and enter the cache."""

import mmap
import os
from pathlib import Path

import torch

from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.messages import STAGING_SLOTS, StagingLayout

_PIECE_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}
_MAX_SLOT_BYTES = 256 << 20
_SLOT_STEPS = 4  # Blocks are exported only between steps, so a slot holds the output of several or transfers would lag.


class StagingBuffer:
    """Implements `BlockCopier`. The memory has no name on any disk, and a page is allocated when it is first used."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        block = runner.read_blocks([0])[0]
        self.piece_blocks = max(_PIECE_BYTES[runner.device.kind] // block.nbytes, 1)
        slot_blocks = max(
            min(_SLOT_STEPS * runner.limits.step_tokens // BLOCK_TOKENS, _MAX_SLOT_BYTES // block.nbytes), 1
        )
        fd = os.memfd_create("kv-staging")
        os.ftruncate(fd, STAGING_SLOTS * slot_blocks * block.nbytes)
        self._blocks = torch.frombuffer(mmap.mmap(fd, 0), dtype=block.dtype).view(-1, *block.shape)
        block_format = f"{runner.block_format} {list(block.shape)}"
        self.layout = StagingLayout(Path(f"/proc/{os.getpid()}/fd/{fd}"), block.nbytes, slot_blocks, block_format)

    def copy_out(self, block_ids: list[int], position: int) -> None:
        try:
            self._blocks[position : position + len(block_ids)] = self._runner.read_blocks(block_ids)
        except torch.OutOfMemoryError as error:
            raise MemoryError from error

    def copy_in(self, block_ids: list[int], position: int) -> None:
        try:
            self._runner.write_blocks(block_ids, self._blocks[position : position + len(block_ids)])
        except torch.OutOfMemoryError as error:
            raise MemoryError from error

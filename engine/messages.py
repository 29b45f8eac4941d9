"""The wire between a worker and its engine process: pickles, over a socket pair that only those two hold.

The worker first sends the engine's config, which is answered by `EngineReady` or a `StartupError`. After that it sends
`Command`s, and the engine sends `EngineOutput`s, `LiveWork` and `Aborted`.

The engine of a prefill or a decode replica also takes `TransferCommand`s. The bytes of KV blocks never go down the
socket: they pass through a staging buffer that both processes map, in which a `position` is counted in blocks.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.engine.inputs import Abort, GenerationRequest, PoolingRequest

STAGING_SLOTS = 8


class _ForSyncRequest:
    """A live request waits for the command, so it preempts queued work."""

    tier = Tier.SYNC


@dataclass(frozen=True)
class StartImport(_ForSyncRequest):
    """Hold the prompt's cached blocks, and reply with all of its hashes. The request's id names the import."""

    request: GenerationRequest


@dataclass(frozen=True)
class ImportBlocks(_ForSyncRequest):
    """The import's next `count` blocks are in the staging buffer."""

    id: int
    count: int
    position: int


class EndImport(NamedTuple):
    id: int


@dataclass(frozen=True)
class ExportBlocks(_ForSyncRequest):
    id: int
    hashes: tuple[bytes, ...]
    position: int


TransferCommand = StartImport | ImportBlocks | EndImport | ExportBlocks
Command = GenerationRequest | PoolingRequest | Abort | Controls | TransferCommand


class TransferReply(NamedTuple):
    id: int
    blocks: int | None
    """How many were exported, or how many the import now holds. None if the import has ended for lack of room."""
    hashes: tuple[bytes, ...] = ()


class PrefillProgress(NamedTuple):
    request_id: int
    computed_tokens: int
    cached_tokens: int


class Aborted(NamedTuple):
    """It follows the request's last token. The counts are 0 if the request had not begun, or had already ended."""

    request_id: int
    prompt_tokens: int
    """How much of the prompt had been computed or found in the prefix cache."""
    cached_tokens: int


class StagingLayout(NamedTuple):
    """The buffer has `STAGING_SLOTS` slots of `slot_blocks` blocks."""

    path: Path
    block_bytes: int
    slot_blocks: int
    block_format: str


@dataclass(frozen=True, slots=True)
class EngineReady:
    device: Device
    context_length: int
    kv_tokens: int
    engine_index: int
    """Which entry of the `SharedDeviceState` this engine writes."""
    ranks: tuple[str, ...] = ()
    """The label of each rank's device, if the model is divided among several. `device` is rank 0's."""
    staging: StagingLayout | None = None
    slots: int | None = None
    """A decoder's. An encoder has no limit of its own."""


@dataclass(frozen=True, slots=True)
class LiveWork:
    """Whether the engine is working on a sync or flex request. If it dies then, no batch item is to blame."""

    running: bool

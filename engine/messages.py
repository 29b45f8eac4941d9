"""What a worker and its engine process say to each other, over a socket pair that only they hold."""

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from slackwater.core.models import Controls, Device
from slackwater.core.results import FinishReason
from slackwater.engine.execution.sampler import Sample
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.scheduling.sequence import Sequence

HEADER = struct.Struct("<I")  # the length of the pickle that follows


@dataclass(frozen=True, slots=True)
class Load:
    """The first message, answered by `Loaded` or a `StartupError`."""

    checkpoint: Checkpoint
    board_dir: Path
    device: str = "auto"
    threads: int | None = None
    kv_cache_mb: int | None = None
    context_length: int | None = None
    slots: int = 64
    memory_share: float = 1.0
    """This model's part of the memory, when several share the device."""
    gpu_kernels: str = "graphs"


@dataclass(frozen=True, slots=True)
class Loaded:
    device: Device
    context_length: int
    kv_tokens: int
    seat: int
    """The engine's column on its device's board."""


class Abort(NamedTuple):
    sequence_id: int


class Token(NamedTuple):
    sequence_id: int
    sample: Sample
    finish_reason: FinishReason | None
    cached_tokens: int


class EngineStats(NamedTuple):
    """Since the engine started, but for the last, which is as of now."""

    batch_tokens: int = 0
    flex_tokens: int = 0
    sync_s: float = 0.0
    queued_s: float = 0.0
    blocks_in_use: int = 0


class EngineOutput(NamedTuple):
    """Sent after every step, and when an abort has left nothing to run."""

    tokens: list[Token]
    tally: EngineStats
    refused: tuple[int, ...] = ()
    """Sync sequences that were dropped because the device has no memory left."""
    ended: tuple[tuple[int, Any], ...] = ()
    """Sequences with the `Failure` that ended them, and an encoder's jobs with their outputs."""


Command = Sequence | Abort | Controls


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[object]:
        """The messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[HEADER.size : end]))
            del self._buffer[:end]
        return messages

"""What an engine process is told to load, and with how much of its device."""

from dataclasses import dataclass
from pathlib import Path

from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint


@dataclass(frozen=True, slots=True)
class EngineConfig:
    checkpoint: Checkpoint
    shared_state_dir: Path
    device: str = "auto"
    threads: int | None = None
    kv_cache_mb: int | None = None
    context_length: int | None = None
    slots: int = 64
    memory_share: float = 1.0
    """This model's part of the memory, when several share the device."""
    gpu_kernels: str = "graphs"
    cpu_dtype: str = "auto"


@dataclass(frozen=True, slots=True)
class EncoderEngineConfig:
    checkpoint: EncoderCheckpoint
    shared_state_dir: Path
    device: str
    threads: int | None
    context_length: int

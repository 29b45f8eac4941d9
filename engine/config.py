"""What an engine process is told to load, and with how much of its device."""

from dataclasses import dataclass
from pathlib import Path

from slackwater.core.settings import Settings
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint


@dataclass(frozen=True, slots=True)
class ParallelConfig:
    """One rank's place among those that share a model."""

    ranks: int
    rank: int
    expert_parallel: bool
    rendezvous: Path | tuple[str, int]
    """Where the ranks find each other: a file if they are on one host, or else rank 0's address and port."""
    hang_s: float = 60.0
    """How long another rank may stay silent."""
    ranks_on_host: int = 1
    address: str = "127.0.0.1"
    """The address of this host at which the other ranks reach this one."""


@dataclass(frozen=True, slots=True)
class EngineConfig:
    checkpoint: Checkpoint
    shared_state_dir: Path
    device: str = "auto"
    threads: int | None = None
    kv_cache_mb: int | None = None
    context_length: int | None = None
    slots: int | None = None
    memory_share: float = 1.0
    """This model's part of the memory, when several share the device."""
    gpu_kernels: str = "graphs"
    cpu_dtype: str = "auto"
    parallel: ParallelConfig | None = None
    kv_transfer: bool = False
    """Whether it exports or imports KV blocks, as a prefill or a decode replica."""
    kv_cache_dtype: str = "auto"
    max_step_tokens: int | None = None
    max_graph_tokens: int | None = None

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, settings: Settings, memory_share: float, parallel: ParallelConfig | None
    ) -> "EngineConfig":
        return cls(
            checkpoint,
            settings.data_dir / "devices",
            settings.device,
            settings.threads,
            settings.kv_cache_mb,
            settings.context_length,
            settings.slots,
            memory_share,
            settings.gpu_kernels,
            settings.cpu_dtype,
            parallel,
            settings.role != "both",
            kv_cache_dtype=settings.kv_cache_dtype,
            max_step_tokens=settings.max_step_tokens,
            max_graph_tokens=settings.max_graph_tokens,
        )


@dataclass(frozen=True, slots=True)
class EncoderEngineConfig:
    checkpoint: EncoderCheckpoint
    shared_state_dir: Path
    device: str
    threads: int | None
    context_length: int

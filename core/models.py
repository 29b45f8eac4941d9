"""A served model, the device under it, and the operator's controls over its queue."""

from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 32
"""Tokens in one block of the KV cache, and so the unit in which `cached_tokens` are counted."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    context_length: int


@dataclass(frozen=True, slots=True)
class Device:
    kind: Literal["cpu", "cuda"]
    uuid: str | None = None
    """A GPU's UUID as NVML spells it (`GPU-…`), because NVML's order is not CUDA's."""


@dataclass(frozen=True, slots=True)
class Controls:
    """How much of a device one model's queued work may take. Operators change these at run time."""

    paused: bool = False
    slack: float = 0.05
    """The share by which queued tokens may lengthen a step that has sync work."""
    min_share: float = 0.05
    """The share of the device that the queue gets after `max_wait_s` with less; 0 makes priority strict."""
    max_wait_s: float = 300.0
    max_queued: int | None = None
    """A cap on queued items in the backend at once; None leaves it to the backend's slots."""
    gate_close: float = 0.30
    """The gate closes when other processes use more than this share of the device; 1 never closes it."""
    gate_open: float = 0.15
    """It opens again when they use less than this."""

"""A served model, the device under it, and the operator's controls over its queue and its prices."""

from dataclasses import dataclass, field
from typing import Literal

from slackwater.core.hours import Hours, parse_hours
from slackwater.core.requests import Tier
from slackwater.core.results import Usage

BLOCK_TOKENS = 32
"""Tokens in one block of the KV cache, and so the unit in which `cached_tokens` are counted."""


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a model can do."""

    task: Literal["generate", "embed", "rerank"] = "generate"
    vision: bool = False
    reasoning: bool = False
    tools: bool = True
    known: bool = True
    """False until an attached server has first answered. Until then its model's task is only a guess."""
    attached: bool = False
    """An attached server runs the model, and its workers take forwarded fields."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that the attached server lists for the model."""
    sampling_defaults: tuple[tuple[str, int | float], ...] = ()
    """Fields of `Sampling`, with the values that the checkpoint recommends."""
    prompt_names: tuple[str, ...] = ()
    """The names of the prompts that were saved with an encoder."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    context_length: int
    capabilities: Capabilities = Capabilities()


@dataclass(frozen=True, slots=True)
class Device:
    kind: Literal["cpu", "cuda", "remote"]
    uuid: str | None = None
    """A GPU's UUID as NVML spells it (`GPU-…`), because NVML's order is not CUDA's."""
    label: str = field(default="the CPU", compare=False)
    """The device's name in messages, worded to fit in the middle of a sentence."""
    product: str | None = field(default=None, compare=False)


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
    """The gate opens again when other processes use less than this share."""
    token_target_ms: float | None = None
    """Queued tokens may fill a step that has sync work up to this time, if that is more than `slack` allows."""
    hours: str | None = None
    """When queued work may run, such as `Mon-Fri 19:00-07:00`; None is always."""
    time_zone: str = "UTC"

    @property
    def open_hours(self) -> Hours | None:
        return parse_hours(self.hours, self.time_zone) if self.hours else None

    def allows_queued_work(self, now: float) -> bool:
        """`now` is in seconds since the epoch."""
        return not self.paused and ((hours := self.open_hours) is None or hours.contains(now))


@dataclass(frozen=True, slots=True)
class Prices:
    """In dollars per million tokens."""

    input: float
    cached_input: float
    output: float
    queued_discount: float = 0.5
    """The share that is taken off for flex and batch work."""

    def nanodollars(self, usage: Usage, tier: Tier) -> int:
        fresh = usage.prompt_tokens - usage.cached_tokens
        micro = fresh * self.input + usage.cached_tokens * self.cached_input + usage.completion_tokens * self.output
        return round(1000 * micro * (1 if tier is Tier.SYNC else 1 - self.queued_discount))

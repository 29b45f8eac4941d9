"""What a worker tells the dashboard. None always means that the figure is not measured."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Preemption = Literal["plugin", "abort"]
"""How queued requests give way on an attached server: our plug-in holds them back, or we abort them."""
TransferOutcome = Literal["ok", "late", "failed", "refused", "incompatible", "no_room", "abandoned"]

SATURATED_SYNC_SHARE = 0.9
"""When live traffic takes more of a device than this, it leaves the queue next to nothing."""


@dataclass(frozen=True, slots=True)
class Transfers:
    """The KV blocks that a decode replica has fetched from prefill replicas since it started."""

    outcomes: dict[str, int] = field(default_factory=dict)
    """How many transfers ended in each `TransferOutcome`."""
    tokens: int = 0
    bytes: int = 0
    nixl_bytes: int = 0
    """The part of `bytes` that NIXL carried."""
    seconds: float = 0.0
    """How long requests waited for transfers, which includes the prefill replica's computation."""


class TargetEstimate(NamedTuple):
    """What the queue would get beside the latest live traffic, if each live token took `token_ms`."""

    token_ms: float
    queued_tokens_per_s: float


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The current state of one replica."""

    device_label: str
    device_product: str | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    kv_tokens: int | None = None
    kv_in_use: int | None = None
    """The KV cache blocks that running sequences hold, in tokens."""
    cache_hit_rate: float | None = None
    """Cached tokens as a share of prompt tokens, since the worker started."""
    others: float | None = None
    """Other programs' share of the device."""
    sync_requests: int = 0
    flex_requests: int = 0
    sync_share: float = 0.0
    """The share of the device's time that sync work took since the previous snapshot."""
    stuck: bool = False
    sm_activity: float | None = None
    unreachable: bool = False
    ranks: tuple[str, ...] = ()
    """The label of each rank's device, if the model is divided among several."""
    expert_parallel: bool = False
    transfers: Transfers | None = None
    target_estimates: tuple[TargetEstimate, ...] = ()
    """The first is for `slack` alone, and the rest ascend. Empty until the replica has timed live tokens."""
    preemption: Preemption | None = None
    """None for the built-in engine."""


class Activity(NamedTuple):
    """A worker's counters, summed over an interval."""

    seconds: float = 0.0
    sync_s: float = 0.0
    queued_s: float = 0.0
    probed_s: float = 0.0
    """The part of `seconds` in which the device's load was measured. `others_s` and `utilized_s` cover only that."""
    others_s: float = 0.0
    utilized_s: float = 0.0
    items: float = 0.0
    queued_tokens: float = 0.0
    work: float = 0.0
    """Of the items that finished, as store/queue/work.py counts it."""

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))


class Timing(NamedTuple):
    """The latency of one sync request."""

    beside_queue: bool
    """Whether queued work was running when the request arrived."""
    first_token_s: float
    per_token_s: float | None

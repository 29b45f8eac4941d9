"""What a worker tells the dashboard. None always means that the figure is not measured."""

from dataclasses import dataclass
from typing import NamedTuple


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

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))


class Timing(NamedTuple):
    """The latency of one sync request."""

    beside_queue: bool
    """Whether queued work was running when the request arrived."""
    first_token_s: float
    per_token_s: float | None

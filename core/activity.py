"""What a worker tells the dashboard. None always means that the figure is not measured."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A replica, now."""

    device_label: str
    device_product: str | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    kv_tokens: int | None = None
    kv_in_use: int | None = None
    """Tokens' worth of blocks that running sequences hold."""
    cache_hit_rate: float | None = None
    """Cached over prompt tokens, since the worker started."""
    others: float | None = None
    """Other programs' share of the device."""
    sync_requests: int = 0
    flex_requests: int = 0
    sync_share: float = 0.0
    """Of the device's time, since the snapshot before."""
    stuck: bool = False
    sm_activity: float | None = None
    unreachable: bool = False


class Activity(NamedTuple):
    """Sums over a stretch of time. A share is a sum over the seconds in which it could be measured."""

    seconds: float = 0.0
    sync_s: float = 0.0
    queued_s: float = 0.0
    probed_s: float = 0.0
    """How much of `seconds` the next two cover."""
    others_s: float = 0.0
    utilized_s: float = 0.0
    items: float = 0.0
    queued_tokens: float = 0.0

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))


class Timing(NamedTuple):
    """Of one sync request."""

    beside_queue: bool
    first_token_s: float
    per_token_s: float | None

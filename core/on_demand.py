"""On-demand models: what a loader says about each model on each of its devices, and what a worker tells its loader."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class LoadState(StrEnum):
    """In the order of how soon the model can answer. These values are stored."""

    LOADED = "loaded"
    LOADING = "loading"
    WAITING = "waiting"
    """It has work, and another model has the device."""
    UNLOADED = "unloaded"
    DOWNLOADING = "downloading"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class LoadStatus:
    """One on-demand model on one device. Times are seconds since the epoch."""

    state: LoadState
    since: float
    load_s: float | None = None
    """How long its last load took."""
    error: str | None = None
    """Why its last download or load failed."""
    retry_at: float | None = None
    added_at: float | None = None
    """Tells the result of one `slackwater models add` from that of an earlier one."""


@dataclass(frozen=True, slots=True)
class OnDemandDevice:
    """A device, or a group of them under tensor parallelism, on which on-demand models take turns."""

    name: str
    """Its worker's name is this, a slash and the model's name."""
    holder: str | None = None
    """The model that is loaded or loading here, or that loads as soon as the one before it has left."""
    models: Mapping[str, LoadStatus] = field(default_factory=dict)
    reserved_until: float = 0.0
    """Until then, the loaded model does not give way to a live request for another."""

    def worker_name(self, model: str) -> str:
        return f"{self.name}/{model}"


@dataclass(frozen=True, slots=True)
class WorkerUse:
    """What a worker is doing now, and has done since it started."""

    sync_requests: int = 0
    flex_requests: int = 0
    has_items: bool = False
    accepted_calls: int = 0
    finished_items: int = 0
    queued_tokens: int = 0


def best_status(devices: Iterable[OnDemandDevice], model: str) -> LoadStatus | None:
    """The model's status on the device where it can answer soonest. None if it is on demand on none of them."""
    statuses = [device.models[model] for device in devices if model in device.models]
    return min(statuses, key=lambda status: (list(LoadState).index(status.state), status.since), default=None)

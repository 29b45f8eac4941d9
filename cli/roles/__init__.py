"""One module for each kind of child process. A child imports only its own, which keeps it small."""

from dataclasses import dataclass, field

from slackwater.core.attachments import Attachment
from slackwater.core.models import ModelInfo

DRAINED = "drained"
"""A worker's last report when it has been asked to leave, and so must not be started again."""
EXIT_GRACE_S = 10.0
"""The time that a child gets beyond `drain_s`, to write its results and exit."""


@dataclass(frozen=True, slots=True)
class Ready:
    """A child's first report, when it has something for the banner."""

    warning: str


@dataclass(frozen=True, slots=True)
class Prepared:
    admin_key: str | None = field(repr=False)
    checkpoints: dict[str, bytes]
    """By model name. They stay pickled so that the supervisor need not import the engine to pass them on."""
    tasks: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Downloaded:
    info: ModelInfo
    checkpoint: bytes
    """Pickled, as in `Prepared`."""


@dataclass(frozen=True, slots=True)
class Replica:
    """One model on one device, or on several ranks."""

    name: str
    model: str
    device: str
    port: int
    memory_share: float
    attachment: Attachment | None = None
    rank_devices: tuple[str, ...] = ()
    """The device of each of its ranks on this host, if it has several ranks in all. The first is `device`."""
    on_demand: bool = False

"""One module for each kind of child process. A child imports only its own, which keeps it small."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Prepared:
    admin_key: str = field(repr=False)
    checkpoints: dict[str, bytes]
    """By model name. They stay pickled so that the supervisor need not import the engine to pass them on."""

"""What an executor keeps for a request from step to step, because it is too large or too costly to send with each."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A host that only runs the GPU report need not have llguidance.
    from slackwater.engine.execution.grammar import GrammarMatcher


@dataclass(slots=True)
class TileState:
    """A tile of an image, for the prompt's tokens from `start` to `stop`. It has its pixels until it is encoded."""

    start: int
    stop: int
    pixels: Any
    embeddings: Any = None


@dataclass(frozen=True, slots=True)
class RequestState:
    matcher: "GrammarMatcher | None" = None
    tiles: list[TileState] = field(default_factory=list)

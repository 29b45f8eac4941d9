"""What an executor keeps for a request from step to step, because it is too large or too costly to send with each."""

from dataclasses import dataclass, field
from typing import Any

from slackwater.engine.execution.grammar import GrammarMatcher


@dataclass(slots=True)
class TileState:
    """A tile of an image, for the prompt's tokens from `start` to `stop`. It has its pixels until it is encoded."""

    start: int
    stop: int
    pixels: Any
    embeddings: Any = None


@dataclass(slots=True)
class RequestState:
    matcher: GrammarMatcher | None = None
    tiles: list[TileState] = field(default_factory=list)
    deferred_logits: Any = None
    """Of the next token, while its sampling waits for a grammar mask. A GPU keeps the last token beside them."""

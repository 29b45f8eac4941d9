"""One stream of tokens in the engine. Prefill and decode are the same thing: `computed` catching up with `tokens`."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slackwater.core.errors import Failure
from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Sampling, Tier

UNKNOWN = -1
"""Holds the place of a token that the device is still choosing."""


class Guide(Protocol):
    def allowed(self, answer: list[int]) -> Any:
        """The tokens that may follow, as packed bits."""

    @property
    def failure(self) -> Failure | None: ...


class ImageInput(NamedTuple):
    data: bytes
    size: tuple[int, int]
    low_detail: bool


@dataclass(slots=True)
class Tile:
    """A part of a picture, whose embeddings replace those of the tokens from `start` to `stop`."""

    start: int
    stop: int
    digest: bytes
    pixels: Any = None
    embeddings: Any = None


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tier: Tier
    salt: bytes
    """Starts the chain of block hashes, so that one account never hits another's cache."""
    tokens: list[int]
    max_length: int
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0

    prompt_length: int = field(init=False)
    computed: int = 0
    """How many tokens have their keys and values in `blocks`."""
    blocks: list[int] = field(default_factory=list)
    furthest: int = 0
    """The most that `computed` has ever been. Work below it is recomputation, which is never counted."""
    cached_tokens: int = 0
    _hashes: list[bytes] = field(default_factory=list)

    grammar: str | None = None
    guide: Guide | None = None
    pictures: tuple[ImageInput, ...] = ()
    tiles: tuple[Tile, ...] = ()

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def sync(self) -> bool:
        return self.tier is Tier.SYNC

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        return len(self.tokens) - (self.tokens[-1] == UNKNOWN)

    def tiles_in(self, start: int, stop: int) -> list[Tile]:
        return [tile for tile in self.tiles if tile.start < stop and start < tile.stop]

    def rows_before_encoding(self) -> int:
        """How many of the pending tokens can be computed without running the vision encoder."""
        waiting = (tile.start for tile in self.tiles if tile.embeddings is None and tile.stop > self.computed)
        return max(next(waiting, len(self.tokens)) - self.computed, 0)

    def allowed(self) -> Any:
        return self.guide.allowed(self.tokens[self.prompt_length :]) if self.guide else None

    def block_hash(self, index: int) -> bytes:
        """Names a full block by every token and picture up to its end. It is cryptographic, so equal means the same."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * BLOCK_TOKENS
            parent = self._hashes[-1] if self._hashes else hashlib.sha256(self.salt).digest()
            block = array("i", self.tokens[start : start + BLOCK_TOKENS])
            seen = b"".join(tile.digest for tile in self.tiles_in(start, start + BLOCK_TOKENS))
            self._hashes.append(hashlib.sha256(parent + block.tobytes() + seen).digest())
        return self._hashes[index]

    def next_shareable_hash(self) -> bytes | None:
        """The hash of the block at `computed`, if another's copy would do. The last token must run, for its logits."""
        if self.computed % BLOCK_TOKENS or self.pending <= BLOCK_TOKENS:
            return None
        return self.block_hash(self.computed // BLOCK_TOKENS)

"""The requests that a worker sends to its engine, already tokenized."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slackwater.core.requests import Pooling, Sampling, Tier


class ImageInput(NamedTuple):
    data: bytes
    """The image file, as the client sent it."""
    size: tuple[int, int]
    low_detail: bool


class ImageFile(NamedTuple):
    """An image on disk. Sent down the engine's socket, its bytes would hold up the live requests behind it."""

    path: Path
    size: tuple[int, int]
    low_detail: bool


class ImageTile(NamedTuple):
    """A part of an image, whose embeddings replace those of the prompt's tokens from `start` to `stop`."""

    start: int
    stop: int
    digest: bytes
    """A hash of the whole image. It goes into the hashes of the KV blocks that hold the tile."""


@dataclass(slots=True)
class GenerationRequest:
    """One choice for a decoder to generate."""

    id: int
    tier: Tier
    cache_salt: bytes
    """Starts the chain of block hashes, so that one account never hits another's prefix cache."""
    prompt_token_ids: list[int]
    max_length: int
    """The most tokens in the prompt and the output together."""
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    grammar: str | None = None
    images: tuple[ImageFile, ...] = ()
    tiles: tuple[ImageTile, ...] = ()
    alone: bool = False
    """It shares no step with another request, because it is suspected of having killed an engine."""
    for_export: bool = False
    """Only its prompt's KV blocks are wanted, by a decode replica. The engine reports its progress after each step."""
    prompt_logprobs: int | None = None
    """k reports the log probability of each prompt token but the first, with those of the k likeliest there."""


class TokenizedText(NamedTuple):
    token_ids: list[int]
    type_ids: list[int]


@dataclass(slots=True)
class PoolingRequest:
    """Texts for an encoder to embed or score."""

    id: int
    tier: Tier
    texts: list[TokenizedText]
    pooling: Pooling
    account: bytes = b""


class Abort(NamedTuple):
    request_id: int
    report: bool = False
    """Whether the engine is to answer with `Aborted`."""

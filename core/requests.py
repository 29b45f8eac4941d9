"""What a client asks of a model, whichever dialect it spoke."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Tier(StrEnum):
    """Who is waiting: someone (sync), a program that can wait as long as it takes (flex), or nobody (batch)."""

    SYNC = "sync"
    FLEX = "flex"
    BATCH = "batch"


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are chosen and when to stop. The defaults change nothing about the model's distribution."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = None
    """None runs until the model stops or the context is full."""
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """None reports no log probabilities; k reports each chosen token's and those of the k likeliest."""


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    """Exactly one of `messages`, `text` and `token_ids` is set."""

    messages: list[dict[str, Any]] | None = None
    """Rendered by the chat template. Each has a `role` and a string `content`; other keys pass to the template."""
    text: str | None = None
    """A raw prompt, which skips the chat template."""
    token_ids: list[int] | None = None
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def characters(self) -> int:
        return len(self.text or "") + sum(len(message["content"]) for message in self.messages or ())

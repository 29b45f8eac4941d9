"""What a model answers: a stream of deltas, or their sum."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    """`cached_tokens` is the part of `prompt_tokens` that was read from the prefix cache."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
        )


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of choice `index`. Each choice ends with one finish reason; the last delta of all carries the usage."""

    index: int = 0
    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    finish_reason: FinishReason
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True, slots=True)
class Generation:
    choices: tuple[Choice, ...]
    usage: Usage

    @classmethod
    def from_deltas(cls, deltas: Iterable[Delta]) -> "Generation":
        """Sum a whole stream. Plain and queued answers are made this way, so they match the streamed one."""
        by_index: dict[int, list[Delta]] = defaultdict(list)
        usage = Usage()
        for delta in deltas:
            by_index[delta.index].append(delta)
            usage = delta.usage or usage
        choices = []
        for _, parts in sorted(by_index.items()):
            finish_reason = parts[-1].finish_reason
            assert finish_reason is not None, "a whole stream finishes every choice"
            logprobs = tuple(entry for part in parts for entry in part.logprobs)
            choices.append(Choice("".join(part.text for part in parts), finish_reason, logprobs))
        return cls(tuple(choices), usage)

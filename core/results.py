"""What a model answers: a stream of deltas, or their sum."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Literal, NamedTuple

from slackwater.core.errors import Failure, Kind
from slackwater.core.extra_fields import ExtraFields

FinishReason = Literal["stop", "length", "tool_calls"]

MAX_RESULT_TOKENS = 2**31 - 1
"""The most that one result can report in each count of its usage. It takes billions of them to fill a counter."""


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


class Candidate(NamedTuple):
    """A token that was chosen at a position, or could have been."""

    token: str
    logprob: float
    token_bytes: bytes | None = None

    def to_bytes(self) -> bytes:
        return self.token.encode() if self.token_bytes is None else self.token_bytes


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()
    """The likeliest tokens at this position, best first."""
    token_bytes: bytes | None = None
    """Set if they are not `token` in UTF-8, as when the token has only a part of a character."""
    top_bytes: tuple[bytes | None, ...] = ()
    """The same for each of `top`, or empty if none of them needs it."""
    unscored: bool = False
    """It is the first token of an echoed prompt, so it has no log probability, and `logprob` is 0."""
    hidden_characters: int = 0
    """With `unscored`: how many characters the tokenizer put before the prompt's text, such as a BOS token's."""

    @classmethod
    def of(cls, chosen: Candidate, top: Sequence[Candidate]) -> "TokenLogprob":
        top_bytes = tuple(each.token_bytes for each in top)
        top_bytes = () if top_bytes.count(None) == len(top) else top_bytes
        return cls(chosen.token, chosen.logprob, tuple(each[:2] for each in top), chosen.token_bytes, top_bytes)

    @property
    def chosen(self) -> Candidate:
        return Candidate(self.token, self.logprob, self.token_bytes)

    @property
    def likeliest(self) -> list[Candidate]:
        return [Candidate(*each, own) for each, own in zip(self.top, chain(self.top_bytes, repeat(None)), strict=False)]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call or, in a stream, a fragment of one. Only the first fragment has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class PoolingOutput:
    """The answer to an `EncodeRequest`: vectors or scores."""

    usage: Usage
    vectors: tuple[bytes, ...] = ()
    """Each is little-endian float32."""
    scores: tuple[tuple[int, float], ...] = ()
    """Pairs of a text's index and its score, best first."""
    pooling: str | None = None
    form: str = ""

    def floats(self) -> list[list[float]]:
        return [array("f", vector).tolist() for vector in self.vectors]

    @staticmethod
    def ranked(scores: Iterable[float], top_k: int | None) -> tuple[tuple[int, float], ...]:
        return tuple(sorted(enumerate(scores), key=lambda pair: -pair[1])[:top_k])


@dataclass(frozen=True, slots=True)
class Delta:
    """Part of choice `index`. Each choice ends with one finish reason; the last delta of all carries the usage."""

    index: int = 0
    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    structured: bool = False
    """Set with the finish reason, if the text was constrained by a JSON schema."""
    pooling_output: PoolingOutput | None = None
    """The whole output of an `EncodeRequest`, whose stream has just this one delta."""
    extra: ExtraFields | None = None
    stop_sequence: str | None = None
    """Set with the finish reason: the stop string that ended the choice, if the backend knows of one."""


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    finish_reason: FinishReason
    logprobs: tuple[TokenLogprob, ...] = ()
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    structured: bool = False
    extra: ExtraFields | None = None
    stop_sequence: str | None = None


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
            text, reasoning = "".join(part.text for part in parts), "".join(part.reasoning for part in parts)
            calls = merge_calls(fragment for part in parts for fragment in part.calls)
            extra = ExtraFields()
            for part in parts:
                if part.extra:
                    extra.extend(part.extra)
            ending = parts[-1].structured, extra or None, parts[-1].stop_sequence
            choices.append(Choice(text, finish_reason, logprobs, reasoning, calls, *ending))
        return cls(tuple(choices), usage)


def merge_calls(fragments: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    by_index: dict[int, list[ToolCall]] = defaultdict(list)
    for fragment in fragments:
        by_index[fragment.index].append(fragment)
    return tuple(
        ToolCall(index, parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
        for index, parts in by_index.items()
    )


RequestOutput = Generation | PoolingOutput


def invalid_value(output: RequestOutput | Delta) -> str | None:
    """Names a value that has the right type, but that no counter or JSON response can hold. None if there is none."""
    if (usage := output.usage) is not None:
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        if min(counts) < 0 or max(counts) > MAX_RESULT_TOKENS:
            return f"a token count outside 0 to {MAX_RESULT_TOKENS:,}"
    match output:
        case Delta():
            return invalid_value(output.pooling_output) if output.pooling_output else _invalid_logprob(output.logprobs)
        case Generation():
            entries = (entry for choice in output.choices for entry in choice.logprobs)
            return _invalid_logprob(entries) if output.choices else "no choices"
        case PoolingOutput():
            if not all(map(_is_finite_vector, output.vectors)):
                return "a vector that is not all finite numbers"
            return None if all(math.isfinite(score) for _, score in output.scores) else "a score that is not finite"


def _invalid_logprob(entries: Iterable[TokenLogprob]) -> str | None:
    for entry in entries:
        if not (entry.logprob < math.inf and all(logprob < math.inf for _, logprob in entry.top)):
            return "a log probability that is NaN or +inf"
    return None


def _is_finite_vector(vector: bytes) -> bool:
    """A float32's last byte is 0x7F or 0xFF only if it is NaN, infinite or past 1e38. This unpacks no float."""
    high_bytes = vector[3::4]
    return len(vector) % 4 == 0 and 0x7F not in high_bytes and 0xFF not in high_bytes


def invalid_result(cause: object) -> Failure:
    return Failure(Kind.INTERNAL, f"The model's answer is not valid ({str(cause)[:200]}); check its server.")


def collect_output(deltas: Sequence[Delta]) -> RequestOutput:
    return deltas[-1].pooling_output or Generation.from_deltas(deltas)


answer_of = collect_output  # the name that release 73b6fa9 documented

"""What a client asks of a model, whichever dialect it spoke."""

from copy import deepcopy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal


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
    min_p: float = 0.0
    """Tokens that are less likely than this share of the likeliest one's probability are never chosen."""
    min_tokens: int = 0
    """No token that ends the answer is chosen, and no stop string counts, until this many have been generated."""
    stop_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False
    """Its arguments must satisfy `parameters` even when the call is not forced."""


@dataclass(frozen=True, slots=True)
class Tools:
    offered: tuple[Tool, ...]
    required: bool = False
    named: str | None = None
    """The one tool that must be called, once."""
    parallel: bool = True
    only: tuple[str, ...] | None = None
    """The names of the tools that may be called, if that is not all of them. The prompt still offers all."""

    @property
    def allowed(self) -> tuple[Tool, ...]:
        names = self.only if self.named is None else (self.named,)
        return self.offered if names is None else tuple(tool for tool in self.offered if tool.name in names)

    def nested(self) -> list[dict[str, Any]]:
        """The tools in OpenAI's nested format, which chat templates and attached servers take."""
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": deepcopy(tool.parameters)}
            for tool in self.offered
        )
        return [{"type": "function", "function": function} for function in functions]


@dataclass(frozen=True, slots=True)
class Image:
    url: str
    """A data URL, or an address that the worker fetches."""
    message: int
    offset: int
    """The image's character offset in the `content` of `messages[message]`."""
    low_detail: bool = False


@dataclass(frozen=True, slots=True)
class Forwarded:
    """What an attached server is sent beside the prompt. The gateway drops it from a request for the native engine."""

    fields: dict[str, Any] = field(default_factory=dict)
    """The fields that the client set, known to us or not, as it wrote them."""
    unsupported: str | None = None
    """The first of `fields` that the native engine refuses."""
    adapter: str | None = None
    """The LoRA adapter that the client named as its model."""
    headers: dict[str, str] = field(default_factory=dict)
    """The client's trace context."""


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    """Exactly one of `messages`, `text` and `token_ids` is set."""

    messages: list[dict[str, Any]] | None = None
    """Rendered by the chat template. Each has a `role` and a string `content`; other keys pass to the template."""
    text: str | None = None
    """A raw prompt, which skips the chat template."""
    token_ids: list[int] | None = None
    sampling: Sampling = field(default_factory=Sampling)
    tools: Tools | None = None
    schema: dict[str, Any] | None = None
    """A JSON schema that the answer must satisfy."""
    images: tuple[Image, ...] = ()
    template_kwargs: dict[str, Any] | None = None
    forwarded: Forwarded | None = None
    continue_final_message: bool = False
    """The last message is the start of the assistant's answer."""
    echo: bool = False
    """The answer begins with the raw prompt and, if `logprobs` is set, its tokens' log probabilities."""

    @property
    def choices(self) -> int:
        return self.sampling.n

    def parts(self, index: int) -> list[str | Image]:
        """A message's content, with its images in their places."""
        content, start = (self.messages or [])[index]["content"], 0
        parts: list[str | Image] = []
        for image in self.images:
            if image.message == index:
                parts += [content[start : image.offset], image]
                start = image.offset
        return [part for part in (*parts, content[start:]) if part]

    @property
    def characters(self) -> int:
        return len(self.text or "") + sum(len(message["content"]) for message in self.messages or ())


Pooling = Literal["mean", "cls"]


@dataclass(frozen=True, slots=True)
class EncodeRequest:
    """A pooling request: it asks for each text's embedding or, with a `query`, each text's score against it."""

    texts: tuple[str, ...]
    query: str | None = None
    pooling: Pooling | None = None
    """None uses the model's default pooling."""
    truncate: bool = False
    top_k: int | None = None
    dimensions: int | None = None
    form: str = ""
    """The response format that the client asked for. It is copied to the result, which may be read much later."""
    forwarded: Forwarded | None = None
    prompt_name: str | None = None
    """Which of the model's saved prompts goes before each text. None uses its default, if it has one."""

    @property
    def choices(self) -> int:
        return 1

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts)) + len(self.query or "")


Request = GenerateRequest | EncodeRequest

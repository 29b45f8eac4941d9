"""What the server answers. Fields that a later server adds are ignored."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field


class _PromptDetails(Struct):
    cached_tokens: int = 0


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    prompt_tokens_details: _PromptDetails = field(default_factory=_PromptDetails)

    @property
    def cached_tokens(self) -> int:
        return self.prompt_tokens_details.cached_tokens


class Answer(Struct, omit_defaults=True):
    response: Any = None
    """The text; the parsed value under a schema; or the scores of a rerank."""
    choices: list[dict[str, Any]] = []
    tool_calls: list[dict[str, Any]] = []
    data: list[list[float]] = []
    """A vector for each text that was embedded."""
    usage: Usage = field(default_factory=Usage)

    @property
    def text(self) -> str:
        return str(self.choices[0]["message"]["content"] or "") if self.choices else ""

    @property
    def finish_reason(self) -> str | None:
        return str(self.choices[0]["finish_reason"]) if self.choices else None


class Failure(Struct):
    code: int
    message: str


class Result(Struct):
    """The result of one item of a batch."""

    index: int = field(name="id")
    """The item's position in the submit."""
    answer: Answer = field(name="result")
    success: bool
    external_reference: str | None = None
    error: Failure | None = None

    @property
    def cancelled(self) -> bool:
        return self.error is not None and self.error.code == 3008


class Page(Struct):
    results: list[Result] = field(name="responses")
    cursor: int
    done: bool


class Progress(Struct):
    total: int
    succeeded: int
    failed: int
    cancelled: int
    pending: int


class Batch(Struct):
    id: str = field(name="request_id")
    model: str
    status: str
    """queued, running, succeeded, failed or cancelled."""
    progress: Progress
    usage: Usage
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    cost: float | None = None
    """In dollars, at the model's current prices. None if the model has no prices."""


class Model(Struct):
    name: str = field(name="id")
    context_length: int
    capabilities: list[str] = []

"""What the server answers. Fields that a later server adds are ignored."""

from datetime import date, datetime
from typing import Any

from msgspec import Struct, field

from slackwater.core.holds import describe_hold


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

    @property
    def expired(self) -> bool:
        return self.error is not None and self.error.code == 3007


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


class Hold(Struct):
    """Why a batch is not moving."""

    cause: str
    """not_due, over_budget, paused, outside_hours, loading, no_worker, gate_closed, live_traffic or behind."""
    message: str
    remedy: str
    since: datetime
    until: datetime | None = None

    def __str__(self) -> str:
        until = self.until.timestamp() if self.until else None
        return describe_hold(self.message, self.remedy, self.since.timestamp(), until)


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
    """In dollars, as it was billed. None if the model had no prices."""
    priority: int = 0
    not_before: datetime | None = None
    deadline: datetime | None = None
    expired: bool = False
    """The deadline ended the batch. Its `status` is then cancelled."""
    hold: Hold | None = None
    seconds_left: float | None = None
    """An estimate. A held batch has none."""
    warning: str | None = None
    """Set if the batch is not expected to meet its deadline."""


class UsageLine(Struct):
    """The fields that the report is not grouped by are None."""

    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None
    day: date | None = None
    key: str | None = None
    model: str | None = None
    tier: str | None = None


class Account(Struct):
    name: str
    weight: float
    monthly_budget: float | None
    """In dollars, as is `spent_this_month`."""
    spent_this_month: float


class KeyBudget(Struct):
    token_budget: int | None
    tokens_used: int


class UsageReport(Struct):
    account: Account
    key: KeyBudget
    lines: list[UsageLine] = field(name="usage")


class Model(Struct):
    name: str = field(name="id")
    context_length: int
    capabilities: list[str] = []

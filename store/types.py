"""What the store takes and returns. Times are seconds since the epoch, on the database's clock."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec

from slackwater.core.activity import Snapshot
from slackwater.core.errors import Failure
from slackwater.core.events import Event, EventType
from slackwater.core.models import Capabilities, Controls, Device, Prices
from slackwater.core.requests import Pooling, Request, Tier
from slackwater.core.results import RequestOutput, Usage

Outcome = RequestOutput | Failure


@dataclass(frozen=True, slots=True)
class Key:
    """Who is calling. The secret itself is never stored."""

    id: str
    account: str
    """The account's id: 32 hex digits."""
    admin: bool = False
    requests_per_minute: int | None = None
    """None leaves it to the setting of the same name."""
    tokens_per_minute: int | None = None
    expires_at: float | None = None
    models: tuple[str, ...] | None = None
    """The only models that it may use, by their own names. None allows all."""
    max_queued_items: int | None = None
    tier: Tier | None = None
    """The tier at which the key's sync and flex requests run, whichever they ask for."""
    budget_spent: bool = False
    """Its own budget, in tokens."""
    monthly_budget_spent: bool = False
    """Its account's budget, in money."""


class Model(msgspec.Struct, frozen=True):
    """A model in the catalogue, as `GET /admin/models` shows it."""

    name: str
    context_length: int
    aliases: tuple[str, ...]
    controls: Controls
    created_at: float
    prices: Prices | None = None
    capabilities: Capabilities = msgspec.field(default_factory=Capabilities, name="abilities")
    alias_pooling: dict[str, Pooling] = msgspec.field(default_factory=dict)
    removed: bool = False
    """It takes no new requests, and is in the catalogue only until its last batch has ended."""

    def adapter(self, name: str) -> str | None:
        """The LoRA adapter that a request for `name` means, if any."""
        return name if name in self.capabilities.adapters and name not in (self.name, *self.aliases) else None


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    """Names one run of the worker; `name` stays the same across restarts."""
    name: str
    model: str
    url: str
    device: Device
    lease_s: float
    slots: int
    draining: bool = False
    gate_closed: bool = False
    live: bool = True
    """False once its lease has run out. It may only have lost the database, and still answer sync requests."""
    snapshot: Snapshot | None = field(default=None, compare=False)
    role: str = "both"
    """`prefill` or `decode` under disaggregated prefill."""


@dataclass(frozen=True, slots=True)
class NewItem:
    request: Request | Failure
    """A `Failure` stands for an input line that was invalid, and becomes the item's result."""
    external_reference: str | None = None


@dataclass(frozen=True, slots=True)
class Idempotency:
    key: str
    digest: bytes
    """A hash of the model and the body, to detect a key that is reused for a different request."""


@dataclass(frozen=True, slots=True)
class Webhook:
    """One submit's own receiver. Without a secret, the account's default secret signs."""

    url: str = field(repr=False)
    secret: str | None = field(default=None, repr=False)


class OpenAIOrigin(NamedTuple):
    """What is kept about a batch that was made through OpenAI's Batch or Responses API, or as a Message Batch."""

    api: Literal["batch", "response", "message_batch"]
    details: bytes


class EndReason(StrEnum):
    """Why a batch ended before its last result. These values are stored."""

    CANCELLED = "cancelled"
    EXPIRED = "expired"
    INVALID = "invalid"


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Batch:
    id: str
    """A UUID."""
    key_id: str
    account: str
    model: str
    requested_model: str
    """The model as the client named it, which may be an alias."""
    status: BatchStatus
    total: int
    succeeded: int
    failed: int
    cancelled: int
    """Items that a cancel or the deadline left unfinished."""
    usage: Usage
    created_at: float
    started_at: float | None
    ended_at: float | None
    api: str | None = None
    details: bytes | None = field(default=None, repr=False)
    deadline: float | None = None
    ending: EndReason | None = None
    errors: bytes | None = None
    validated_at: float | None = None
    priority: int = 0
    not_before: float | None = None
    cost: float | None = None
    """In dollars, at the prices that were in force as its results were stored. None if there were none."""
    retry_of: str | None = None

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    """The item's place in the submit, from 0."""
    external_reference: str | None
    outcome: Outcome
    succeeded: bool
    """How the batch counted it. A success whose stored bytes are damaged still has a `Failure` as its outcome."""


@dataclass(frozen=True, slots=True)
class ResultPage:
    results: tuple[Result, ...]
    cursor: int
    """Pass it as `after` to go on from here, now or once more items have finished."""
    done: bool
    """The batch has ended and no result lies past this page."""


class Lease(NamedTuple):
    """The right to finish one item. Each claim of the item raises `token`, which fences off earlier holders."""

    batch: int
    position: int
    token: int


@dataclass(frozen=True, slots=True)
class ClaimedItem:
    lease: Lease
    request_id: str
    account: str
    request: Request
    alone: bool
    """Its engine or its worker has died under it twice: run it with no other batch item in the backend."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    revoked: frozenset[Lease]
    """Leases that the worker named but no longer holds (cancelled or expired): stop their items."""
    controls: Controls
    superseded: bool
    """Another worker has registered under this name, so this one can claim no more."""
    draining: bool
    unnamed: frozenset[Lease]
    """Old leases that the worker holds but did not name, because their claim's reply was lost: give them back."""


@dataclass(frozen=True, slots=True)
class UsageRecord:
    key: Key
    model: str
    tier: Tier
    usage: Usage
    requests: int = 1
    nanodollars: int | None = None
    """What the requests cost. None if their model had no prices."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An account-wide webhook receiver."""

    id: str
    name: str
    url: str = field(repr=False)
    secret: str = field(repr=False)
    event_types: tuple[EventType, ...]
    created_at: float
    account: str
    updated_at: float | None = None


@dataclass(frozen=True, slots=True)
class Subscription:
    """Workers AI's events of one model, for a queue that is pulled from here or, with a `url`, pushed to."""

    name: str
    event_types: tuple[EventType, ...]
    model: str | None
    queue: str
    enabled: bool
    url: str = field(default="", repr=False)
    token: str = field(default="", repr=False)
    id: str = ""
    created_at: float = 0.0
    updated_at: float = 0.0


@dataclass(frozen=True, slots=True)
class File:
    id: str
    name: str
    size: int | None
    """None for a result file whose size has not been computed yet."""
    created_at: float
    expires_at: float | None
    batch: str | None
    of_failures: bool
    number: int
    """The row id under which the file's chunks are stored."""


@dataclass(frozen=True, slots=True)
class DeliveryLease:
    """The right to make one attempt at a delivery. Only the newest lease works, and only once."""

    delivery: int
    token: int
    overdue: bool = False
    """The previous lease was never used, which means that the broker lost its message."""


@dataclass(frozen=True, slots=True)
class DeliveryAttempt:
    """All that is needed to send one event to one receiver."""

    webhook_id: str
    number: int
    age_s: float
    """Seconds since the event."""
    event: Event
    subscription: str
    url: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    """Each secret adds a signature. There are two for a day after a rotation."""
    trusted: bool
    """The admin key named this target, so the address guard lets it be anything."""
    is_test: bool = False
    to_queue: bool = False
    """The receiver is a Cloudflare Queue, and `secrets` holds only its bearer token."""


class DeliveryState(StrEnum):
    WAITING = "waiting"
    HANDED_OUT = "handed_out"
    SENDING = "sending"
    DELIVERED = "delivered"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Delivery:
    webhook_id: str
    event_type: EventType
    state: DeliveryState
    attempts: int
    due_at: float | None
    last_outcome: str | None

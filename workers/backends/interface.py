"""What a worker needs from whatever runs its model."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from slackwater.core.activity import Preemption, TargetEstimate, Transfers
from slackwater.core.models import Controls, Device, ModelInfo
from slackwater.core.requests import GenerateRequest, Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.protocol.internal import TokenizerRequest
from slackwater.protocol.kv_transfer import BlocksCall, NixlLease


@dataclass(frozen=True, slots=True)
class BackendStatus:
    healthy: bool
    """False once the engine has died, or has been given up as hung."""
    busy_s: float
    """Seconds that Slackwater's engines have kept this device busy. Only differences mean anything."""
    queued_tokens: int
    """Tokens computed for batch items so far. While it stands still, they are making no progress."""
    stuck: bool = False
    """The engine has work that it may run, and is not running it. It will be given up unless it moves again."""
    flex_tokens: int = 0
    recomputed_tokens: int = 0
    """The part of `queued_tokens` and `flex_tokens` that the native engine computed again after a preemption."""
    sync_s: float = 0.0
    """Seconds of the device that this engine has spent on sync work so far."""
    queued_s: float = 0.0
    kv_tokens: int | None = None
    kv_in_use: int | None = None
    usage: Usage = field(default_factory=Usage)
    """The total usage of the requests that the backend has finished."""
    live_work: bool = False
    """The engine is working on a sync or flex request, or was when it died."""
    unreachable: bool = False
    """An attached server does not answer. Its items wait in this worker, which claims no more."""
    refusing: bool = False
    """An attached server answers, but refuses queued requests."""
    failing_sequences: int = 0
    """Batch sequences that an attached server has failed on, or is expected to. They wait for their next try."""
    ranks: tuple[str, ...] = ()
    """The label of each rank's device, if the model is divided among several."""
    role: str = "both"
    transfers: Transfers | None = None
    target_estimates: tuple[TargetEstimate, ...] = ()
    preemption: Preemption | None = None


class Backend(Protocol):
    model: ModelInfo
    device: Device
    slots: int
    """How many sequences of each tier can run at once. Further requests wait inside the backend."""

    def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        """Answer one request, of either kind. Closing the generator, or cancelling its reader, frees the slot.

        With `alone`, a backend that controls its steps gives the request steps of its own.

        Raises `RequestError`: before the first delta for a request that can never run, and with
        `Kind.ENGINE_DIED` at any point if the engine dies. `Kind.UNAVAILABLE` means that a later try may succeed.
        """

    def apply_controls(self, controls: Controls) -> None:
        """Apply the controls. With `paused`, queued work stays where it is and keeps its tokens."""

    def status(self) -> BackendStatus: ...

    async def died(self) -> None:
        """Return once the engine is gone for good."""


@runtime_checkable
class Attached(Backend, Protocol):
    """A backend over an attached server."""

    @property
    def reachable(self) -> bool:
        """The opposite of `status().unreachable`, and cheap enough to ask before every live request."""

    async def tokenize(self, request: TokenizerRequest) -> str:
        """Answer with JSON, from the server's tokenizer, or raise `RequestError`."""


@runtime_checkable
class CountsTokens(Protocol):
    """A backend with a tokenizer of its own."""

    async def count_tokens(self, request: GenerateRequest, account: str) -> int:
        """The size of a chat's prompt, which may be past the context. It uses no device."""


@dataclass(frozen=True, slots=True)
class PrefillReplica:
    url: str
    token: str = field(repr=False)


class BlockSource(Protocol):
    """What a prefill replica offers to decode replicas, for the three calls of `protocol.kv_transfer`."""

    format: str

    def prefill(self, request: Request, account: str) -> AsyncGenerator[Delta, None]: ...

    def export(self, call: BlocksCall) -> AbstractAsyncContextManager[memoryview | NixlLease]: ...

    def release(self, lease_id: bytes) -> bool: ...


@runtime_checkable
class Disaggregated(Protocol):
    """A backend that can be a prefill or a decode replica."""

    exporter: BlockSource | None

    def generate(
        self, request: Request, tier: Tier, account: str, *, prefill: PrefillReplica | None = None
    ) -> AsyncGenerator[Delta, None]:
        """A decode replica may have `prefill` compute the prompt. Any other ignores it."""

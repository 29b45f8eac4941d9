"""Runs requests on an attached server: sync ones at once, and queued ones as admission control allows."""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from slackwater.core.attachments import Attachment
from slackwater.core.errors import Kind, RequestError
from slackwater.core.models import Controls, Device, ModelInfo
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.protocol.common.images import data_url, is_data_url
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.choices import merged
from slackwater.workers.backends.attached.chunked_prefill import ChunkedPrefill
from slackwater.workers.backends.attached.discovery import (
    ServerInfo,
    ServerKind,
    check_health,
    default_max_tokens,
    discover,
    passes_trial,
    read_load,
)
from slackwater.workers.backends.attached.embeddings import encode
from slackwater.workers.backends.attached.resumable import ResumableGeneration
from slackwater.workers.backends.attached.retries import Retries
from slackwater.workers.backends.attached.tracking import TrackedRequest
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream
from slackwater.workers.backends.attached.wire import CHAT, COMPLETIONS, Body, StreamReader, body_of
from slackwater.workers.backends.images import ImageFetcher
from slackwater.workers.backends.interface import BackendStatus

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUSY_POLL_S, _QUIET_POLL_S, _IDLE_POLL_S = 0.15, 0.3, 1.0
_SYNC_TIMEOUT_FACTOR = 5
"""A sync request's read timeout, in units of `hang_s`. It has no second try, and a long prefill sends nothing."""


class AttachedBackend:
    def __init__(self, upstream: Upstream, info: ServerInfo, attachment: Attachment, settings: Settings) -> None:
        self.info = info
        self.model = ModelInfo(attachment.name, info.context_length or settings.context_length or 0, info.capabilities)
        self.device = Device("remote", attachment.root, attachment.root)
        self._upstream, self._attachment, self._hang_s = upstream, attachment, settings.hang_s
        self._admission = AdmissionController(
            info.slots or settings.slots or DEFAULT_SLOTS, time.monotonic, info.gauge_lag_s
        )
        self.slots = min(self._admission.max_queued, settings.slots or DEFAULT_SLOTS)
        self._retries = Retries(self._admission, lambda: passes_trial(upstream, info, queued=True), settings.hang_s)
        self._prefill = (
            ChunkedPrefill(upstream, info, lambda: self._admission.expects_live)
            if info.kind is ServerKind.LLAMA_CPP
            else None
        )
        self._images = ImageFetcher(settings)
        self._tokens: Counter[Tier] = Counter()
        self._usage = Usage()
        self._has_work = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    @classmethod
    @asynccontextmanager
    async def connect(cls, attachment: Attachment, settings: Settings) -> AsyncIterator["AttachedBackend"]:
        """Discover the server and give a backend for it. If the server is down, wait until it is up."""
        async with aclosing(Upstream(attachment)) as upstream:
            info, logged = None, None
            while info is None:
                try:
                    info = await discover(upstream, attachment)
                except ServerUnavailable as error:
                    if logged != (logged := str(error)):
                        log.warning("Waiting for %s: %s.", attachment.root, error)
                    await asyncio.sleep(_IDLE_POLL_S)
            backend = cls(upstream, info, attachment, settings)
            try:
                yield backend
            finally:
                backend._watching.cancel()
                backend._retries.close()

    async def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        if isinstance(request, EncodeRequest) == (self.info.capabilities.task == "generate"):
            raise RequestError(Kind.INVALID_REQUEST, "The model's server does not support this type of request.")
        try:
            if isinstance(request, EncodeRequest):
                deltas = self._encode(request, tier, account)
            else:
                deltas = merged(await self._choices(request, tier, account))
            async with aclosing(deltas):
                async for delta in deltas:
                    self._usage += delta.usage or Usage()
                    yield delta
        except ServerUnavailable as error:  # Only from a sync request. The gateway then asks another replica.
            kind = Kind.NO_CAPACITY if error.status else Kind.ENGINE_DIED
            raise RequestError(
                kind, f"The model's server did not answer ({error}); try again, {OR_QUEUE_IT}."
            ) from None
        except ServerError as error:
            raise RequestError(Kind.INTERNAL, f"The model's server failed on this request with {error}.") from None

    def apply_controls(self, controls: Controls) -> None:
        self._admission.controls = controls
        self._admission.schedule()

    def status(self) -> BackendStatus:
        admission = self._admission
        return BackendStatus(
            healthy=True,
            busy_s=admission.busy_s,
            queued_tokens=self._tokens[Tier.BATCH],
            flex_tokens=self._tokens[Tier.FLEX],
            sync_s=admission.sync_s,
            queued_s=admission.queued_s,
            usage=self._usage,
            unreachable=not admission.reachable,
            refusing=admission.refusing,
            failing_sequences=admission.failing_sequences,
            target_estimates=admission.target_estimates(),
        )

    async def died(self) -> None:
        """A server that is down may come back, so this ends only if our own polling task fails."""
        await asyncio.shield(self._watching)

    async def _watch(self) -> NoReturn:
        admission, root = self._admission, self._attachment.root
        while True:
            asked_at, load = time.monotonic(), None
            try:
                if self.info.has_metrics:
                    load = await read_load(self._upstream, self.info, self._hang_s)
                if not admission.reachable or admission.refusing or not (load or admission.has_queued):
                    await check_health(self._upstream, self.info, self._hang_s)
            except ServerUnavailable as error:
                if admission.reachable and error.status != 429:
                    log.warning("%s is down (%s). Its queued work waits.", root, error)
                    admission.on_unreachable()
                admission.schedule()
            else:
                if not admission.reachable:
                    log.info("%s is back.", root)
                admission.reachable = True
                admission.observe(asked_at, load)
                self._retries.probe_if_silent()
            await asyncio.sleep(_BUSY_POLL_S if admission.expects_live else _QUIET_POLL_S)
            if not admission.has_queued:
                self._has_work.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), _IDLE_POLL_S)

    def _common_fields(self, tier: Tier, account: str) -> Body:
        fields: Body = {"model": self.info.model}
        if self.info.takes_cache_salt:
            fields["cache_salt"] = hashlib.sha256(f"{self._attachment.key}/{account}".encode()).hexdigest()
        if tier is not Tier.SYNC and self.info.queued_priority is not None:
            fields["priority"] = self.info.queued_priority
        return fields

    async def _choices(self, request: GenerateRequest, tier: Tier, account: str) -> list[AsyncGenerator[Delta, None]]:
        """One stream for each choice. Each is its own request, so that it is admitted, preempted and resumed alone."""
        # An image URL is fetched here, behind the address guard, and never by the server.
        images = {
            image: image.url if is_data_url(image.url) else data_url(await self._images.read(image, tier, account))
            for image in request.images
        }
        body = self._common_fields(tier, account) | body_of(request, self.info, images)
        if (
            request.messages is None
            and body["max_tokens"] is None
            and self.info.kind in (ServerKind.VLLM, ServerKind.SGLANG)
        ):
            body["max_tokens"] = await default_max_tokens(self._upstream, self.info, request)
        bodies = [body | {"seed": body["seed"] + n} if n and "seed" in body else body for n in range(request.choices)]
        return [
            self._run_sync(request, each) if tier is Tier.SYNC else self._run_queued(request, each, tier, account)
            for each in bodies
        ]

    async def _run_sync(self, request: GenerateRequest, body: Body) -> AsyncGenerator[Delta, None]:
        reader, path = StreamReader(request), CHAT if request.messages else COMPLETIONS
        with self._tracking(TrackedRequest(Tier.SYNC)) as tracked:
            events = self._upstream.events(path, body, _SYNC_TIMEOUT_FACTOR * self._hang_s, reader.progress)
            async with aclosing(events):
                async for event in events:
                    counted = reader.usage.completion_tokens
                    if delta := reader.read(event):
                        yield delta
                        self._admission.on_tokens(tracked, reader.usage.completion_tokens - counted)
        yield reader.last()

    async def _run_queued(
        self, request: GenerateRequest, body: Body, tier: Tier, account: str
    ) -> AsyncGenerator[Delta, None]:
        """No delta is yielded before the end, because a preempted request may have to start again."""
        generation = ResumableGeneration(self._upstream, self.info, request, body, self._prefill)
        tracked = TrackedRequest(tier, account)

        def on_tokens(tokens: int) -> None:
            tracked.resumable = generation.resumable
            self._tokens[tier] += max(tokens, 0)
            self._admission.on_tokens(tracked, tokens)

        for delta in await self._run_when_admitted(tracked, lambda timeout_s: generation.run(timeout_s, on_tokens)):
            if delta.usage:
                self._tokens[tier] += delta.usage.prompt_tokens - delta.usage.cached_tokens
            yield delta

    async def _encode(self, request: EncodeRequest, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        async def ask(path: str, body: Body) -> Body:
            tracked = TrackedRequest(tier, account, preemptible=False)

            async def call(timeout_s: float) -> Body:
                answer = await self._upstream.json(path, self._common_fields(tier, account) | body, timeout_s)
                self._admission.on_tokens(tracked, 0)
                return answer

            if tier is not Tier.SYNC:
                return await self._run_when_admitted(tracked, call)
            with self._tracking(tracked):
                return await call(_SYNC_TIMEOUT_FACTOR * self._hang_s)

        delta = await encode(request, self.info, ask, queued=tier is not Tier.SYNC)
        self._tokens[tier] += (delta.usage or Usage()).prompt_tokens
        yield delta

    async def _run_when_admitted(self, tracked: TrackedRequest, run: Callable[[float], Coroutine[Any, Any, T]]) -> T:
        """Call `run(timeout_s)` each time the request is admitted, until it succeeds or fails by its own fault."""
        self._has_work.set()
        with self._tracking(tracked):
            return await self._retries.run(tracked, run)

    @contextmanager
    def _tracking(self, tracked: TrackedRequest) -> Iterator[TrackedRequest]:
        self._admission.add(tracked)
        try:
            yield tracked
        finally:
            self._admission.remove(tracked)

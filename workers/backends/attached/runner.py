"""Sends requests to an attached server: sync ones at once, and queued ones as admission control allows."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, TypeVar

from slackwater.core.attachments import Attachment
from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request, Tier
from slackwater.core.results import Delta, Usage
from slackwater.core.settings import Settings
from slackwater.protocol.common.errors import OR_QUEUE_IT
from slackwater.protocol.common.token_estimate import CHARACTERS_PER_TOKEN
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.choices import merged, merged_usage
from slackwater.workers.backends.attached.chunked_prefill import ChunkedPrefill
from slackwater.workers.backends.attached.discovery import default_max_tokens
from slackwater.workers.backends.attached.embeddings import encode
from slackwater.workers.backends.attached.fields import model_name
from slackwater.workers.backends.attached.resumable import ResumableGeneration
from slackwater.workers.backends.attached.retries import Retries
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.tracking import TrackedRequest
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream
from slackwater.workers.backends.attached.wire import Body, StreamReader, body_of, usage_of
from slackwater.workers.backends.images import ImageFetcher
from slackwater.workers.backends.partial_usage import PartialUsage

T = TypeVar("T")

_SYNC_TIMEOUT_FACTOR = 5
"""A sync request's read timeout, in units of `hang_s`. It has no second try, and a long prefill sends nothing."""


class RequestRunner:
    def __init__(
        self,
        upstream: Upstream,
        info: ServerInfo,
        attachment: Attachment,
        settings: Settings,
        admission: AdmissionController,
        retries: Retries,
    ) -> None:
        self._upstream, self._info, self._attachment, self._hang_s = upstream, info, attachment, settings.hang_s
        self._admission, self._retries = admission, retries
        self._prefill = (
            ChunkedPrefill(upstream, info, lambda: self._admission.expects_live)
            if info.kind is ServerKind.LLAMA_CPP
            else None
        )
        self._images = ImageFetcher(settings)
        self.tokens: Counter[Tier] = Counter()
        self.usage = Usage()
        self.has_work = asyncio.Event()
        """Set whenever a queued request arrives."""

    async def generate(self, request: Request, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        if isinstance(request, EncodeRequest) == (self._info.capabilities.task == "generate"):
            raise RequestError(Kind.INVALID_REQUEST, "The model's server does not support this type of request.")
        try:
            if isinstance(request, EncodeRequest):
                deltas = self._encode(request, tier, account)
            else:
                deltas = merged(await self._choices(request, tier, account))
            async with aclosing(deltas):
                async for delta in deltas:
                    self.usage += delta.usage or Usage()
                    yield delta
        except ServerUnavailable as error:  # Only from a sync request. The gateway then asks another replica.
            kind = Kind.NO_CAPACITY if error.status else Kind.ENGINE_DIED
            raise RequestError(
                kind, f"The model's server did not answer ({error}); try again, {OR_QUEUE_IT}."
            ) from None
        except ServerError as error:
            raise RequestError(Kind.INTERNAL, f"The model's server failed on this request with {error}.") from None

    def _common_fields(self, request: Request, tier: Tier, account: str) -> Body:
        fields: Body = {"model": model_name(request, self._info)}
        if self._info.takes_cache_salt:
            fields["cache_salt"] = hashlib.sha256(f"{self._attachment.key}/{account}".encode()).hexdigest()
        if (priority := self._info.priorities.get(tier)) is not None:
            fields["priority"] = priority
        return fields

    async def _choices(self, request: GenerateRequest, tier: Tier, account: str) -> list[AsyncGenerator[Delta, None]]:
        """One stream for each choice. Each is its own request, so that it is admitted, preempted and resumed alone."""
        # An image URL is fetched here, behind the address guard, and never by the server.
        images = {image: await self._images.upright_url(image, tier, account) for image in request.images}
        body = body_of(request, self._info, images) | self._common_fields(request, tier, account)
        if (
            request.messages is None
            and "max_tokens" not in body
            and self._info.kind in (ServerKind.VLLM, ServerKind.SGLANG)
        ):
            body["max_tokens"] = await default_max_tokens(self._upstream, self._info, request)
        bodies = [body | {"seed": body["seed"] + n} if n and "seed" in body else body for n in range(request.choices)]
        counted: Sequence[StreamReader | ResumableGeneration]
        if tier is Tier.SYNC:
            counted = readers = [StreamReader(request) for _ in bodies]
            streams = list(map(self._run_sync, readers, bodies))
        else:
            counted = generations = [
                ResumableGeneration(self._upstream, self._info, request, each, self._prefill) for each in bodies
            ]
            streams = [self._run_queued(each, tier, account) for each in generations]

        async def partial_usage() -> Usage:
            return merged_usage(request, [each.usage for each in counted])

        PartialUsage.provide(partial_usage)
        return streams

    async def _run_sync(self, reader: StreamReader, body: Body) -> AsyncGenerator[Delta, None]:
        with self._tracking(TrackedRequest(Tier.SYNC)) as tracked:
            events = reader.events(self._upstream, body, _SYNC_TIMEOUT_FACTOR * self._hang_s)
            async with aclosing(events):
                async for event in events:
                    counted = reader.usage.completion_tokens
                    if delta := reader.read(event):
                        yield delta
                        self._admission.on_tokens(tracked, reader.usage.completion_tokens - counted)
        yield reader.last()

    async def _run_queued(
        self, generation: ResumableGeneration, tier: Tier, account: str
    ) -> AsyncGenerator[Delta, None]:
        """No delta is yielded before the end, because a preempted request may have to start again."""
        tracked = TrackedRequest(tier, account)

        def on_tokens(tokens: int) -> None:
            tracked.resumable = generation.resumable
            self.tokens[tier] += max(tokens, 0)
            self._admission.on_tokens(tracked, tokens)

        for delta in await self._run_when_admitted(tracked, lambda timeout_s: generation.run(timeout_s, on_tokens)):
            if delta.usage:
                self.tokens[tier] += delta.usage.prompt_tokens - delta.usage.cached_tokens
            yield delta

    async def _encode(self, request: EncodeRequest, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        common = self._common_fields(request, tier, account)
        headers = request.forwarded.headers if request.forwarded else None
        answered, in_flight = Usage(), Usage()

        async def partial_usage() -> Usage:
            return answered + in_flight

        PartialUsage.provide(partial_usage)

        async def ask(path: str, body: Body) -> Body:
            tracked = TrackedRequest(tier, account, preemptible=False)

            async def call(timeout_s: float) -> Body:
                nonlocal answered, in_flight
                # A server reports nothing of a call that is aborted, and runs it all the same.
                in_flight = Usage(sum(map(len, body.get("input") or body["documents"])) // CHARACTERS_PER_TOKEN)
                try:
                    answer = await self._upstream.json(path, body | common, timeout_s, headers=headers)
                except Exception:
                    in_flight = Usage()
                    raise
                with suppress(LookupError, TypeError, AttributeError, ValueError):  # `encode` refuses such an answer.
                    answered, in_flight = answered + (usage_of(answer) or Usage()), Usage()
                self._admission.on_tokens(tracked, 0)
                return answer

            if tier is not Tier.SYNC:
                return await self._run_when_admitted(tracked, call)
            with self._tracking(tracked):
                return await call(_SYNC_TIMEOUT_FACTOR * self._hang_s)

        delta = await encode(request, self._info, ask, queued=tier is not Tier.SYNC)
        self.tokens[tier] += (delta.usage or Usage()).prompt_tokens
        yield delta

    async def _run_when_admitted(self, tracked: TrackedRequest, run: Callable[[float], Coroutine[Any, Any, T]]) -> T:
        """Call `run(timeout_s)` each time the request is admitted, until it succeeds or fails by its own fault."""
        self.has_work.set()
        with self._tracking(tracked):
            return await self._retries.run(tracked, run)

    @contextmanager
    def _tracking(self, tracked: TrackedRequest) -> Iterator[TrackedRequest]:
        self._admission.add(tracked)
        try:
            yield tracked
        finally:
            self._admission.remove(tracked)

"""Runs requests on an attached server: live ones at once, and queued ones as the governor allows."""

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
from slackwater.core.settings import Settings
from slackwater.protocol.errors import OR_QUEUE_IT
from slackwater.protocol.images import data_url, is_data_url
from slackwater.workers.attached.choices import merged
from slackwater.workers.attached.discovery import Facts, Server, check, discover, read_load, room_after, works
from slackwater.workers.attached.encodings import encode
from slackwater.workers.attached.governor import Governor, Ticket
from slackwater.workers.attached.slices import Slicer
from slackwater.workers.attached.upstream import Crowded, Fault, Outage, Silence, Upstream
from slackwater.workers.attached.wire import CHAT, COMPLETIONS, Body, StreamReader, body_of
from slackwater.workers.attached.work import Work
from slackwater.workers.backend import BackendStatus
from slackwater.workers.images import ImageFetcher

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUSY_POLL_S, _QUIET_POLL_S, _IDLE_POLL_S = 0.15, 0.3, 1.0
_MOST_FAULTS = 3
_LIVE_PATIENCE = 5
"""In units of `hang_s`. A live request has no second try, and a long prompt is silent for long."""


class AttachedBackend:
    def __init__(self, upstream: Upstream, facts: Facts, attachment: Attachment, settings: Settings) -> None:
        self.facts = facts
        self.model = ModelInfo(attachment.name, facts.context_length or settings.context_length or 0, facts.abilities)
        self.device = Device("remote", attachment.root, attachment.root)
        self._upstream, self._attachment, self._hang_s = upstream, attachment, settings.hang_s
        self._governor = Governor(facts.slots or settings.slots, time.monotonic, facts.gauge_lag_s)
        self.slots = min(self._governor.most_queued, settings.slots)
        self._slicer = (
            Slicer(upstream, facts, lambda: self._governor.wary) if facts.server is Server.LLAMA_CPP else None
        )
        self._images = ImageFetcher(settings)
        self._tokens: Counter[Tier] = Counter()
        self._usage = Usage()
        self._has_work = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    @classmethod
    @asynccontextmanager
    async def connect(cls, attachment: Attachment, settings: Settings) -> AsyncIterator["AttachedBackend"]:
        """It waits for a server that is down."""
        async with aclosing(Upstream(attachment)) as upstream:
            facts, told = None, None
            while facts is None:
                try:
                    facts = await discover(upstream, attachment)
                except Outage as outage:
                    if told != (told := str(outage)):
                        log.warning("Waiting for %s: %s.", attachment.root, outage)
                    await asyncio.sleep(_IDLE_POLL_S)
            backend = cls(upstream, facts, attachment, settings)
            try:
                yield backend
            finally:
                backend._watching.cancel()

    async def generate(self, request: Request, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        if isinstance(request, EncodeRequest) == (self.facts.abilities.task == "generate"):
            raise RequestError(Kind.INVALID_REQUEST, "The model's server does not do this kind of work.")
        try:
            if isinstance(request, EncodeRequest):
                deltas = self._encode(request, tier, account)
            else:
                deltas = merged(await self._choices(request, tier, account))
            async with aclosing(deltas):
                async for delta in deltas:
                    self._usage += delta.usage or Usage()
                    yield delta
        except Outage as outage:  # Only a live request ends so. The gateway then asks another replica.
            kind = Kind.NO_CAPACITY if outage.status else Kind.ENGINE_DIED
            raise RequestError(
                kind, f"The model's server did not answer ({outage}); try again, {OR_QUEUE_IT}."
            ) from None
        except Fault as fault:
            raise RequestError(Kind.INTERNAL, f"The model's server failed on this request with {fault}.") from None

    def steer(self, controls: Controls) -> None:
        self._governor.controls = controls
        self._governor.decide()

    def status(self) -> BackendStatus:
        governor = self._governor
        return BackendStatus(
            healthy=True,
            busy_s=governor.busy_s,
            queued_tokens=self._tokens[Tier.BATCH],
            flex_tokens=self._tokens[Tier.FLEX],
            sync_s=governor.sync_s,
            queued_s=governor.queued_s,
            usage=self._usage,
            unreachable=not governor.reachable,
            refusing=governor.refusing,
        )

    async def died(self) -> None:
        """The server may always come back, so only a failure of our own ends this."""
        await asyncio.shield(self._watching)

    async def _watch(self) -> NoReturn:
        governor, root = self._governor, self._attachment.root
        while True:
            asked_at, load = time.monotonic(), None
            try:
                if self.facts.has_metrics:
                    load = await read_load(self._upstream, self.facts, self._hang_s)
                if not governor.reachable or governor.refusing or not (load or governor.has_queued):
                    await check(self._upstream, self.facts, self._hang_s)
            except Outage as outage:
                if governor.reachable and outage.status != 429:
                    log.warning("%s is down (%s). Its queued work waits.", root, outage)
                    governor.reachable = False
                governor.decide()
            else:
                if not governor.reachable:
                    log.info("%s is back.", root)
                governor.reachable = True
                governor.observe(asked_at, load)
            await asyncio.sleep(_BUSY_POLL_S if governor.wary else _QUIET_POLL_S)
            if not governor.has_queued:
                self._has_work.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), _IDLE_POLL_S)

    def _envelope(self, tier: Tier, account: str) -> Body:
        envelope: Body = {"model": self.facts.model}
        if self.facts.takes_salt:
            envelope["cache_salt"] = hashlib.sha256(f"{self._attachment.key}/{account}".encode()).hexdigest()
        if tier is not Tier.SYNC and self.facts.queued_priority is not None:
            envelope["priority"] = self.facts.queued_priority
        return envelope

    async def _choices(self, request: GenerateRequest, tier: Tier, account: str) -> list[AsyncGenerator[Delta, None]]:
        """Each is a request of its own, so that it is counted, stopped and continued as one."""
        # An address is fetched here, behind our guard, and never by the server.
        images = {
            image: image.url if is_data_url(image.url) else data_url(await self._images.read(image, tier))
            for image in request.images
        }
        body = self._envelope(tier, account) | body_of(request, self.facts, images)
        if (
            request.messages is None
            and body["max_tokens"] is None
            and self.facts.server in (Server.VLLM, Server.SGLANG)
        ):
            body["max_tokens"] = await room_after(self._upstream, self.facts, request)
        bodies = [body | {"seed": body["seed"] + n} if n and "seed" in body else body for n in range(request.choices)]
        return [
            self._live(request, each) if tier is Tier.SYNC else self._queued(request, each, tier) for each in bodies
        ]

    async def _live(self, request: GenerateRequest, body: Body) -> AsyncGenerator[Delta, None]:
        reader, path = StreamReader(request), CHAT if request.messages else COMPLETIONS
        with self._place(Ticket(Tier.SYNC)) as ticket:
            async with aclosing(self._upstream.events(path, body, _LIVE_PATIENCE * self._hang_s)) as events:
                async for event in events:
                    counted = reader.usage.completion_tokens
                    if delta := reader.read(event):
                        yield delta
                        self._governor.heard(ticket, reader.usage.completion_tokens - counted)
        yield reader.last()

    async def _queued(self, request: GenerateRequest, body: Body, tier: Tier) -> AsyncGenerator[Delta, None]:
        """Nothing is passed on before the end, because a run may have to start again."""
        work = Work(self._upstream, self.facts, request, body, self._slicer)
        ticket = Ticket(tier)

        def heard(tokens: int) -> None:
            ticket.resumable = work.resumable
            self._tokens[tier] += max(tokens, 0)
            self._governor.heard(ticket, tokens)

        for delta in await self._when_allowed(ticket, lambda silent_s: work.run(silent_s, heard)):
            if delta.usage:
                self._tokens[tier] += delta.usage.prompt_tokens - delta.usage.cached_tokens
            yield delta

    async def _encode(self, request: EncodeRequest, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        async def ask(path: str, body: Body) -> Body:
            ticket = Ticket(tier, stoppable=False)

            async def call(silent_s: float) -> Body:
                answer = await self._upstream.json(path, self._envelope(tier, account) | body, silent_s)
                self._governor.heard(ticket, 0)
                return answer

            if tier is not Tier.SYNC:
                return await self._when_allowed(ticket, call)
            with self._place(ticket):
                return await call(_LIVE_PATIENCE * self._hang_s)

        delta = await encode(request, self.facts, ask, queued=tier is not Tier.SYNC)
        self._tokens[tier] += (delta.usage or Usage()).prompt_tokens
        yield delta

    async def _when_allowed(self, ticket: Ticket, run: Callable[[float], Coroutine[Any, Any, T]]) -> T:
        """`run` takes how long a silence to bear. It is tried until its end is the request's own doing."""
        changed, silent_s, faults = asyncio.Event(), self._hang_s, 0
        ticket.notify = changed.set
        self._has_work.set()
        with self._place(ticket):
            while True:
                try:
                    return await _while_running(ticket, changed, lambda: run(silent_s))  # noqa: B023
                except Outage as outage:
                    silent_s *= 2 if isinstance(outage, Silence) else 1  # Its prompt may really take that long.
                    self._governor.turned_away(ticket, crowded=isinstance(outage, Crowded))
                except Fault:
                    self._governor.turned_away(ticket)
                    faults += await works(self._upstream, self.facts)
                    if faults == _MOST_FAULTS:
                        raise

    @contextmanager
    def _place(self, ticket: Ticket) -> Iterator[Ticket]:
        self._governor.enter(ticket)
        try:
            yield ticket
        finally:
            self._governor.leave(ticket)


async def _while_running(ticket: Ticket, changed: asyncio.Event, run: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Starts `run` whenever the ticket starts, and cancels it whenever the ticket stops."""
    task: asyncio.Task[T] | None = None
    try:
        while not (task and task.done()):
            changed.clear()
            if ticket.running and task is None:
                task = asyncio.create_task(run())
                task.add_done_callback(lambda _: changed.set())
            elif task and not ticket.running:
                task.cancel()
                task = None
            await changed.wait()
        return task.result()
    finally:
        if task:
            task.cancel()

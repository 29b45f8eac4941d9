"""The backend for an attached server. It watches the server's health and load, and reports them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from slackwater.core.attachments import Attachment
from slackwater.core.models import Controls, Device, ModelInfo
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from slackwater.protocol.internal import TokenizerRequest
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.discovery import check_health, discover, passes_trial
from slackwater.workers.backends.attached.gauges import Load, read_load
from slackwater.workers.backends.attached.plugin import Plugin
from slackwater.workers.backends.attached.retries import Retries
from slackwater.workers.backends.attached.runner import RequestRunner
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.tokenization import forward_tokenization
from slackwater.workers.backends.attached.upstream import ServerUnavailable, Upstream
from slackwater.workers.backends.interface import BackendStatus

log = logging.getLogger(__name__)

# Each poll costs vLLM's API server 5 to 10 ms, in which it sends no tokens.
_BUSY_POLL_S, _QUIET_POLL_S, _IDLE_POLL_S, _PLUGIN_POLL_S = 0.15, 0.5, 1.0, 2.0


class AttachedBackend:
    def __init__(
        self,
        upstream: Upstream,
        info: ServerInfo,
        attachment: Attachment,
        settings: Settings,
        plugin: Plugin | None = None,
    ) -> None:
        self.upstream, self.info = upstream, info
        self.model = ModelInfo(attachment.name, info.context_length or settings.context_length or 0, info.capabilities)
        self.device = Device("remote", attachment.root, attachment.root)
        self._attachment, self._hang_s = attachment, settings.hang_s
        self._admission = AdmissionController(
            info.slots or settings.slots or DEFAULT_SLOTS,
            time.monotonic,
            info.gauge_lag_s,
            gauges_follow_steps=info.kind is ServerKind.VLLM,
        )
        self._admission.plugin = plugin
        self.slots = min(self._admission.max_queued, settings.slots or (plugin.slots if plugin else DEFAULT_SLOTS))
        # The plug-in would hold a queued probe back for as long as there is live work.
        self._retries = Retries(
            self._admission, lambda: passes_trial(upstream, info, queued=not self._admission.plugin), settings.hang_s
        )
        self._wake = asyncio.Event()
        self._runner = RequestRunner(upstream, info, attachment, settings, self._admission, self._retries)
        self._watching = asyncio.create_task(self._watch())

    @classmethod
    @asynccontextmanager
    async def connect(cls, attachment: Attachment, settings: Settings) -> AsyncIterator["AttachedBackend"]:
        """Discover the server and give a backend for it. If the server is down, wait until it is up."""
        async with aclosing(Upstream(attachment)) as upstream:
            logged = None
            while True:
                try:
                    info = await discover(upstream, attachment)
                    plugin = await Plugin.find(upstream, info, settings.hang_s)
                    break
                except ServerUnavailable as error:
                    if logged != (logged := str(error)):
                        log.warning("Waiting for %s: %s.", attachment.root, error)
                    await asyncio.sleep(_IDLE_POLL_S)
            backend = cls(upstream, replace(info, slots=plugin.slots) if plugin else info, attachment, settings, plugin)
            try:
                yield backend
            finally:
                backend._watching.cancel()
                backend._retries.close()

    @property
    def reachable(self) -> bool:
        return self._admission.reachable

    def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        return self._runner.generate(request, tier, account)

    async def tokenize(self, request: TokenizerRequest) -> str:
        return await forward_tokenization(self.upstream, self.info, request, self._hang_s)

    def apply_controls(self, controls: Controls) -> None:
        self._admission.controls = controls
        self._admission.schedule()
        self._wake.set()

    def status(self) -> BackendStatus:
        admission = self._admission
        return BackendStatus(
            healthy=True,
            busy_s=admission.busy_s,
            queued_tokens=self._runner.tokens[Tier.BATCH],
            flex_tokens=self._runner.tokens[Tier.FLEX],
            sync_s=admission.sync_s,
            queued_s=admission.queued_s,
            usage=self._runner.usage,
            unreachable=not admission.reachable,
            refusing=admission.refusing,
            failing_sequences=admission.failing_sequences,
            preemption="plugin" if admission.plugin else "abort",
            target_estimates=admission.target_estimates(),
        )

    async def died(self) -> None:
        """A server that is down may come back, so this ends only if our own polling task fails."""
        await asyncio.shield(self._watching)

    async def _watch(self) -> NoReturn:
        admission, root = self._admission, self._attachment.root
        while True:
            asked_at = time.monotonic()
            self._wake.clear()
            try:
                load = await self._poll()
            except ServerUnavailable as error:
                if admission.reachable and error.status != 429:
                    log.warning("%s is down (%s). Its queued work waits.", root, error)
                    admission.on_unreachable()
                admission.schedule()
            else:
                if not admission.reachable:
                    log.info("%s is back%s.", root, ", with the scheduler plug-in" if admission.plugin else "")
                admission.reachable = True
                admission.observe(asked_at, load)
                self._retries.probe_if_silent()
            if admission.plugin and admission.reachable:
                await _wait(self._wake, _PLUGIN_POLL_S)
                continue
            await asyncio.sleep(_BUSY_POLL_S if admission.expects_direct else _QUIET_POLL_S)
            if not admission.has_queued:
                self._runner.has_work.clear()
                await _wait(self._runner.has_work, _IDLE_POLL_S)

    async def _poll(self) -> Load | None:
        """Raises `ServerUnavailable` if the server is down."""
        admission, upstream, info = self._admission, self.upstream, self.info
        load = await read_load(upstream, info, self._hang_s) if info.has_metrics else None
        if not admission.reachable or admission.refusing or not (load or admission.has_queued):
            await check_health(upstream, info, self._hang_s)
        if not admission.reachable:  # It may have been started again with other flags.
            admission.plugin = await Plugin.find(upstream, info, self._hang_s)
        # Each exchange counts as a request in vLLM's metrics, so an idle worker makes none.
        if (plugin := admission.plugin) and (admission.has_queued or plugin.controls != admission.controls):
            await plugin.exchange(admission.controls, self._hang_s)
        return load


async def _wait(event: asyncio.Event, at_most_s: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), at_most_s)

"""The backend for an attached server. It watches the server's health and load, and reports them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NoReturn

from slackwater.core.attachments import Attachment
from slackwater.core.models import Controls, Device, ModelInfo
from slackwater.core.requests import Request, Tier
from slackwater.core.results import Delta
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from slackwater.workers.backends.attached.admission import AdmissionController
from slackwater.workers.backends.attached.discovery import check_health, discover, passes_trial
from slackwater.workers.backends.attached.gauges import read_load
from slackwater.workers.backends.attached.retries import Retries
from slackwater.workers.backends.attached.runner import RequestRunner
from slackwater.workers.backends.attached.server_info import ServerInfo
from slackwater.workers.backends.attached.upstream import ServerUnavailable, Upstream
from slackwater.workers.backends.interface import BackendStatus

log = logging.getLogger(__name__)

_BUSY_POLL_S, _QUIET_POLL_S, _IDLE_POLL_S = 0.15, 0.3, 1.0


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
        self._runner = RequestRunner(upstream, info, attachment, settings, self._admission, self._retries)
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

    def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        return self._runner.generate(request, tier, account)

    def apply_controls(self, controls: Controls) -> None:
        self._admission.controls = controls
        self._admission.schedule()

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
                self._runner.has_work.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._runner.has_work.wait(), _IDLE_POLL_S)

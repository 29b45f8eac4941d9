"""Joins the operator's controls, the model's hours and the gate into the controls that the backend obeys."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from slackwater.core.models import Controls
from slackwater.workers.backends.interface import Backend
from slackwater.workers.gate.async_probe import AsyncProbe
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State


class BackendControls:
    def __init__(self, backend: Backend, gate: Gate, controls: Controls) -> None:
        self._backend = backend
        self._gate = gate
        self.requested = controls
        self.effective = replace(controls, paused=not controls.allows_queued_work(time.time()))
        """Paused if the operator says so, outside the model's hours, or if the gate is not open."""
        backend.apply_controls(self.effective)

    @property
    def gate_closed(self) -> bool:
        return self._gate.state is State.CLOSED

    def set_requested(self, controls: Controls) -> None:
        self.requested = controls
        self._apply()

    async def follow_gate(self, probe: AsyncProbe, on_change: Callable[[], None]) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_S)
            self._gate.update(await probe.sample(), self.requested)
            if self._apply():
                on_change()

    def _apply(self) -> bool:
        """True if the backend's controls have changed."""
        may_run = self._gate.open and self.requested.allows_queued_work(time.time())
        if changed := (controls := replace(self.requested, paused=not may_run)) != self.effective:
            self.effective = controls
            self._backend.apply_controls(controls)
        return changed

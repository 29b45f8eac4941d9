"""Joins the operator's controls and the gate into the controls that the backend obeys."""

import asyncio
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
        self.effective = controls
        """Paused if the operator says so or the gate is not open."""
        backend.apply_controls(controls)

    @property
    def gate_closed(self) -> bool:
        return self._gate.state is State.CLOSED

    def set_requested(self, controls: Controls) -> None:
        self.requested = controls
        self._apply()

    async def follow_gate(self, probe: AsyncProbe, on_change: Callable[[], None]) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_S)
            reading, was_open = await probe.sample(), self._gate.open
            self._gate.update(reading, self.requested)
            if self._gate.open != was_open:
                self._apply()
                on_change()

    def _apply(self) -> None:
        controls = replace(self.requested, paused=self.requested.paused or not self._gate.open)
        if controls != self.effective:
            self.effective = controls
            self._backend.apply_controls(controls)

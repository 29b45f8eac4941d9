"""Joins the operator's controls and the gate into the controls that the backend obeys."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from slackwater.core.models import Controls
from slackwater.workers.backend import Backend
from slackwater.workers.gate.policy import SAMPLE_S, Gate, State


class Steering:
    def __init__(self, backend: Backend, gate: Gate, controls: Controls) -> None:
        self._backend = backend
        self._gate = gate
        self.asked = controls
        self.in_force = controls
        """Paused if the operator says so or the gate is not open."""
        backend.steer(controls)

    @property
    def gate_closed(self) -> bool:
        return self._gate.state is State.CLOSED

    def ask(self, controls: Controls) -> None:
        self.asked = controls
        self._apply()

    async def follow_gate(self, on_change: Callable[[], None]) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_S)
            was_open = self._gate.open
            self._gate.update(self.asked)
            if self._gate.open != was_open:
                self._apply()
                on_change()

    def _apply(self) -> None:
        controls = replace(self.asked, paused=self.asked.paused or not self._gate.open)
        if controls != self.in_force:
            self.in_force = controls
            self._backend.steer(controls)

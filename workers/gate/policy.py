"""When queued work may use the device. Pure: the readings and the clock are passed in."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from slackwater.core.models import Controls

log = logging.getLogger(__name__)

SAMPLE_S = 0.25
"""How often `Gate.update` expects to be called."""
CLOSE_AFTER_S = 1.4
"""Load that ends sooner is a blip, such as a client program starting."""
OPEN_AFTER_S = 1.9
"""Quiet that ends sooner is only a pause in the neighbour's work, such as a training job between epochs."""
# Our own work can hide a neighbour on a full device, so queued work pauses to look for one: after this long under
# suspicion, for at most this long, and usually at most this often.
LOOK_AFTER_S = 0.9
LOOK_FOR_S = 2.4
LOOK_EVERY_S = 15.0
LOOK_SHARE = 0.04
"""Looks take at most this share of the time. Where a device's figure is slow to fall, they are long, and so rarer."""
LOOK_SOON_S = 4.0
"""A program allocates before it computes. So once unlisted memory grows, looks come this often, and then back off."""
UNLISTED_BYTES = 64 << 20
"""Unlisted memory up to this much is the driver's own bookkeeping. A CUDA context takes more."""
BLIND_AFTER_S = 10.0
"""With no figure for this long, the backend's free slots alone decide."""


@dataclass(frozen=True, slots=True)
class Reading:
    """Bounds on the share of the device that other programs want. They differ when our own load could hide theirs."""

    least: float
    most: float
    full: bool = False
    """The device has no idle time left, so a neighbour would be getting less than it wants."""
    total: float | None = None
    """The device's whole load, ours included."""
    sm_activity: float | None = None
    """The share of a GPU's multiprocessors that were busy. It is only shown: programs take turns on the whole GPU, so
    one with small kernels loses as much time to us as one with large kernels."""
    unlisted_bytes: int = 0
    """GPU memory in use that no listed process holds. NVML does not list the processes of other containers."""


class Probe(Protocol):
    """Its calls may block. A worker makes them one at a time, from a thread other than its event loop's."""

    def sample(self) -> Reading | None:
        """The load since the last call. None means that the device gives no figure, which is not a figure of zero."""

    def memory(self) -> tuple[int, int] | None:
        """The device's bytes in use, and in all."""


class State(Enum):
    OPEN = auto()
    LOOKING = auto()
    """Queued work is paused for a moment, to measure other programs' load without ours."""
    CLOSED = auto()


class Gate:
    def __init__(self, clock: Callable[[], float], model: str) -> None:
        self.state = State.OPEN
        self.reading: Reading | None = None
        self.probed_s = self.others_s = self.utilized_s = 0.0
        """The time that readings have covered so far, and in it, others' load and the whole load."""
        self._clock = clock
        self._model = model
        now = clock()
        self._known_at = self._sampled_at = now
        # When a reading last agreed with the current state. The state changes only after a run of readings that do not.
        self._settled_at = now
        self._looked_at = self._memory_grew_at = -math.inf
        self._look_every_s = LOOK_EVERY_S
        self._unlisted_bytes = math.inf  # the least since it last grew

    @property
    def open(self) -> bool:
        return self.state is State.OPEN

    def update(self, reading: Reading | None, controls: Controls) -> None:
        self.reading, now = reading, self._clock()
        covered_s, self._sampled_at = min(now - self._sampled_at, 4 * SAMPLE_S), now
        if reading is not None:
            self._known_at = now
            self.probed_s += covered_s
            self.others_s += covered_s * reading.least
            self.utilized_s += covered_s * (reading.total or reading.least)
            if reading.unlisted_bytes > self._unlisted_bytes + UNLISTED_BYTES:
                self._memory_grew_at, self._unlisted_bytes = now, reading.unlisted_bytes
            self._unlisted_bytes = min(self._unlisted_bytes, reading.unlisted_bytes)
        if controls.gate_close >= 1:
            self._open(now, "the gate is switched off")
        elif reading is None:
            self._settled_at = now
            if self.state is State.LOOKING or now - self._known_at >= BLIND_AFTER_S:
                self._open(now, "the device gives no utilization figure")
        elif self.state is State.CLOSED:
            if reading.least > controls.gate_open:
                self._settled_at = now
            elif now - self._settled_at >= OPEN_AFTER_S:
                self._open(now, "other programs have left the device")
        else:
            self._watch(reading, controls.gate_close, now)

    def _watch(self, reading: Reading, threshold: float, now: float) -> None:
        taken = reading.least > threshold
        lasted_s = now - self._settled_at
        if taken:
            if lasted_s >= CLOSE_AFTER_S:
                self.state, self._settled_at = State.CLOSED, now
                message = "Queued work for %s is paused: other programs are using %.0f%% of the device."
                log.info(message, self._model, reading.least * 100)
        elif self.state is State.LOOKING:
            if reading.most <= threshold or now - self._looked_at >= LOOK_FOR_S:
                self.state, self._settled_at = State.OPEN, now
                self._look_every_s = max(LOOK_EVERY_S, (now - self._looked_at) / LOOK_SHARE)
        elif reading.most <= threshold or not reading.full:
            self._settled_at = now
        elif not self._may_look(now):
            # A suspicion that cannot be checked yet must not pile up until any blip closes the gate.
            self._settled_at = max(self._settled_at, now - LOOK_AFTER_S)
        elif lasted_s >= LOOK_AFTER_S:
            self.state, self._looked_at = State.LOOKING, now

    def _may_look(self, now: float) -> bool:
        if (waited_s := now - self._looked_at) >= self._look_every_s:
            return True
        return waited_s >= max(LOOK_SOON_S, self._looked_at - self._memory_grew_at)

    def _open(self, now: float, reason: str) -> None:
        if self.state is State.CLOSED:
            log.info("Queued work for %s resumes: %s.", self._model, reason)
            # A neighbour that comes straight back must be found as quickly as the first time.
            self._looked_at = -math.inf
        self.state, self._settled_at = State.OPEN, now

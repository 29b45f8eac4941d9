"""Slackwater with its scheduling taken out, for comparison. Python loads this in each process that has it on its path.

priority-alone   Sync work is first in every step, and queued work fills the rest. No slack, and no giving way.
threshold-alone  The engine knows no tiers. Queued work runs while the device's whole load is under 80%.
"""

import os

import psutil

from slackwater.core.models import Controls
from slackwater.engine.scheduling.scheduler import Scheduler, SchedulerOutput

THRESHOLD_PERCENT = 80


def fill_in_order(self: Scheduler, now: float, **_: object) -> SchedulerOutput | None:
    self.cache.age(now)
    plan = SchedulerOutput(forced=True)  # a forced step does not give way
    if os.environ["ABLATION"] == "priority-alone":
        self._fill(plan, self.sync, float("inf"))
        self._fill(plan, self.queued, float("inf"))
    else:
        self._fill(plan, sorted(self.sync + self.queued, key=lambda sequence: sequence.id), float("inf"))
    return plan if plan.chunks else None


Scheduler.plan = fill_in_order

if os.environ["ABLATION"] == "threshold-alone":
    from slackwater.workers.gate.policy import Gate, State

    def follow_whole_load(self: Gate, controls: Controls) -> None:
        """A closed gate stops new items only: `fill_in_order` ignores a pause."""
        self.state = State.OPEN if psutil.cpu_percent() < THRESHOLD_PERCENT else State.CLOSED

    Gate.update = follow_whole_load

"""Slackwater with its scheduling taken out, for comparison. Python loads this in each process that has it on its path.

priority-alone   Sync work is first in every step, and queued work fills the rest. No slack, and no step is preempted.
threshold-alone  The engine knows no tiers. Queued work runs while the device's whole load is under 80%.
"""

import math
import os
import sys
from unittest.mock import patch

THRESHOLD_PERCENT = 80


def remove_scheduling(by_priority: bool) -> None:
    from slackwater.engine.scheduling.output import SchedulerOutput
    from slackwater.engine.scheduling.policy import StepKind
    from slackwater.engine.scheduling.scheduler import Scheduler, _Batch

    def fill_in_order(self: Scheduler, now: float, **_: object) -> SchedulerOutput | None:
        self.block_manager.expire_protection(now)
        batch = _Batch()
        if by_priority:
            self._fill(batch, self.sync, math.inf)
            self._fill(batch, self.queued, math.inf)
        else:
            self._fill(batch, sorted(self.sync + self.queued, key=lambda sequence: sequence.id), math.inf)
        return self._output(StepKind.SYNC, batch, batch.shape)  # The loop never preempts a sync step.

    patch.object(Scheduler, "schedule", fill_in_order).start()


def gate_on_whole_load() -> None:
    import psutil

    from slackwater.core.models import Controls
    from slackwater.workers.gate.policy import Gate, State

    def follow_whole_load(self: Gate, controls: Controls) -> None:
        """A closed gate stops new items only: `fill_in_order` ignores a pause."""
        self.state = State.OPEN if psutil.cpu_percent() < THRESHOLD_PERCENT else State.CLOSED

    patch.object(Gate, "update", follow_whole_load).start()


try:
    remove_scheduling(by_priority=os.environ["ABLATION"] == "priority-alone")
    if os.environ["ABLATION"] == "threshold-alone":
        gate_on_whole_load()
except Exception as error:
    # Python carries on after an error in this file, so the benchmark would measure Slackwater with nothing taken out.
    sys.exit(f"The ablation could not be applied: {error!r}")

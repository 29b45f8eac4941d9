"""Applies the policy to a scheduler that is not ours, by saying how much queued work each of its steps may take."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from slackwater.core.activity import TargetEstimate
from slackwater.engine.scheduling.cost_fit import CostFit
from slackwater.engine.scheduling.cost_model import BatchShape
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.piggybacking import Piggybacking
from slackwater.engine.scheduling.policy import EXPECT_LIVE_S, MIN_SHARE_STEP, Policy, StepKind

# A step cannot be interrupted there, so a live request waits for the one under way. A step of only queued work lasts at
# most this many one-token steps, with and without live traffic expected. Shorter steps waste more on their fixed time.
SHORT_STEP, LONG_STEP = 4.5, 48.0


class Tokens(NamedTuple):
    """Tokens of one sequence, which a step may compute or has computed."""

    start: int
    number: int
    sampled: int
    """How many go through the output layer, if all of them are computed."""


class Allowance(NamedTuple):
    """The queued work that a step may take: the first `decodes` of those offered, and then some prefill."""

    decodes: int = 0
    prefill_tokens: int = 0


def shape_of(chunks: Iterable[Tokens], shape: BatchShape = BatchShape()) -> BatchShape:  # noqa: B008
    tokens, sampled, reads, pairs, _ = shape
    for start, number, own_sampled in chunks:
        tokens, sampled = tokens + number, sampled + own_sampled
        reads, pairs = reads + start, pairs + number * (start + number // 2)
    return BatchShape(tokens, sampled, reads, pairs)


class StepLimiter:
    def __init__(self, *, in_graphs: bool) -> None:
        self.policy = Policy()
        self.sync_s = self.queued_s = 0.0
        self._fit = CostFit()
        self._costs = self._fit.model
        self._piggybacking = Piggybacking(self._costs, self.policy, in_graphs=in_graphs)
        self._live_at = self._finished_at = -math.inf
        self._idle_with_queued = False

    def next_step(self, now: float, *, has_sync: bool, has_queued: bool) -> StepKind | None:
        if has_sync:
            self._live_at = now
        return self.policy.next_step(has_sync=has_sync, has_queued=has_queued, others_have_sync=False)

    def allowance(
        self, now: float, kind: StepKind, live: BatchShape, decodes: Sequence[Tokens], prefills: Iterable[Tokens]
    ) -> Allowance:
        """`live` is the step's shape so far. A step with no live work always gets something."""
        if (limit_s := self._limit_s(now, kind, live)) is None:
            return Allowance()
        # Past the sizes that have been timed the cost model only guesses, so steps grow by doubling.
        most_tokens = max(2 * self._fit.timed_tokens, 1)

        def too_large(shape: BatchShape) -> bool:
            return shape.tokens > most_tokens or self._costs.predict_s(shape) > limit_s

        shapes = list(accumulate(decodes, lambda shape, each: shape_of((each,), shape), initial=live))
        fitting = bisect_right(shapes, False, lo=1, key=too_large) - 1
        shape = shapes[fitting]
        for each in prefills if fitting == len(decodes) else ():
            if too_large(whole := shape_of((each,), shape)):
                counts = range(1, each.number)
                count = bisect_right(counts, False, key=lambda n: too_large(shape.plus(each.start, n, False)))
                shape = shape.plus(each.start, count, False)
                break
            shape = whole
        if not shape.tokens:
            return Allowance(decodes=1) if decodes else Allowance(prefill_tokens=1)
        return Allowance(fitting, shape.tokens - shapes[fitting].tokens)

    def record_launch(self, kind: StepKind, shape: BatchShape, live: BatchShape) -> SchedulerOutput:
        """The step as the other scheduler has filled it. Give the result to `record_end`."""
        step = SchedulerOutput(0, kind, [], shape, live)
        if shape.tokens:
            self._piggybacking.record_launch(step, has_first_tokens=live.tokens > live.sampled)
        if kind is StepKind.MIN_SHARE:  # Now, since the next step may be planned before this one ends.
            seconds = self._costs.predict_s(shape) if shape.tokens else self._shortest_s()
            self.policy.record(kind, seconds, seconds, had_queued=True)
        return step

    def record_end(
        self, step: SchedulerOutput, launched_at: float, now: float, *, has_sync: bool, has_queued: bool, timed: bool
    ) -> None:
        """A step is not `timed` if it did work that its shape does not show, such as encoding an image."""
        started_at = max(launched_at, self._finished_at)
        if self._finished_at > -math.inf:
            self.policy.record(None, started_at - self._finished_at, 0.0, had_queued=self._idle_with_queued)
        seconds, self._finished_at, self._idle_with_queued = now - started_at, now, has_queued
        if not step.shape.tokens or seconds <= 0:
            return
        queued_s = seconds * (1 - self._costs.predict_s(step.sync_shape) / self._costs.predict_s(step.shape))
        self.sync_s, self.queued_s = self.sync_s + seconds - queued_s, self.queued_s + queued_s
        if step.kind is not StepKind.MIN_SHARE:
            self.policy.record(step.kind, seconds, queued_s, had_queued=has_queued)
        if self._fit.timed_tokens:
            self._piggybacking.record_time(step, seconds, has_sync=has_sync)
        if timed or not self._fit.timed_tokens:
            self._fit.observe(step.shape, seconds)

    def target_estimates(self) -> tuple[TargetEstimate, ...]:
        return self._piggybacking.estimates() if self._fit.timed_tokens else ()

    def _limit_s(self, now: float, kind: StepKind, live: BatchShape) -> float | None:
        if kind is StepKind.MIN_SHARE:
            return MIN_SHARE_STEP * self._shortest_s()
        if kind is StepKind.QUEUED:
            short_s = (SHORT_STEP if now - self._live_at <= EXPECT_LIVE_S else LONG_STEP) * self._shortest_s()
            return max(short_s, (self.policy.controls.token_target_ms or 0) / 1000)
        if not (live.tokens and self._fit.timed_tokens and self.policy.queue_may_run(others_have_sync=False)):
            return None
        return self._piggybacking.limit_s(live, has_first_tokens=live.tokens > live.sampled)

    def _shortest_s(self) -> float:
        return self._costs.predict_s(BatchShape(tokens=1, sampled=1))

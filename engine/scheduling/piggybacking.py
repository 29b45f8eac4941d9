"""Which sync steps take queued tokens too, and up to what predicted time."""

from slackwater.core.activity import TargetEstimate
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import Policy
from slackwater.engine.scheduling.slack import Slack
from slackwater.engine.scheduling.target_estimator import TargetEstimator

_ALONE_EVERY = 16  # One sync step in this many has no piggybacked tokens, so that its time alone stays known.
_ALONE_AFTER_OOM = 100  # sync steps with no piggybacked tokens, after a step that had some ran out of memory


class Piggybacking:
    def __init__(self, cost_model: CostModel, policy: Policy, *, in_graphs: bool = False) -> None:
        """`in_graphs` is for a server whose CUDA graphs the cost model does not know."""
        self._costs, self._policy, self._in_graphs = cost_model, policy, in_graphs
        self._slack, self._estimator = Slack(), TargetEstimator()
        self._sync_steps = 0
        self._first_step = 0  # the first sync step that may have piggybacked tokens
        self.unused_s = 0.0
        """The time that sync steps have left unused since a queued step was suspended."""

    def limit_s(self, live: BatchShape, *, has_first_tokens: bool) -> float | None:
        """For the next sync step, or None if it is to run alone.

        Slack is saved only in graphs, where one step's may not pay for the jump to the next size.
        """
        self._sync_steps += 1
        if not self._sync_steps % _ALONE_EVERY or self._sync_steps < self._first_step:
            return None
        alone_s = self._costs.predict_s(live)
        saves = (self._in_graphs or self._costs.graph_tokens > 0) and not has_first_tokens
        limit_s = self._slack.limit_s(self._policy.controls, alone_s, may_use_saved=saves)
        return limit_s if limit_s > alone_s else None

    def is_held_up_by(self, suspended: SchedulerOutput) -> bool:
        """A suspended step keeps its sequences out of sync steps, for good if live streams never stop.

        So it should be dropped once that has cost more than its progress is likely to be worth. In graphs it would
        start again anyway.
        """
        costs = self._costs
        return suspended.num_tokens <= costs.graph_tokens or self.unused_s > costs.predict_s(suspended.shape) / 2

    def pause_after_oom(self) -> None:
        self._first_step = self._sync_steps + _ALONE_AFTER_OOM

    def record_launch(self, output: SchedulerOutput, *, has_first_tokens: bool) -> None:
        self._estimator.record(output)
        if has_first_tokens:  # A request must not pay for slack that was saved before it began.
            self._slack.forget_saved()
        elif output.sync_shape.tokens:
            predict_s = self._costs.predict_s
            self._slack.save(self._policy.controls, predict_s(output.sync_shape), predict_s(output.shape))

    def record_time(self, output: SchedulerOutput, seconds: float, *, has_sync: bool) -> None:
        live, controls = output.sync_shape, self._policy.controls
        if live.tokens or not has_sync:
            self._slack.record_against_target(controls, seconds if live.tokens else None)
        if live.tokens and live.tokens == live.sampled:
            table_s = self._costs.predict_s(live) / self._costs.slowdown
            self._slack.record_against_slack(controls, seconds, table_s, piggybacked=output.shape != live)

    def estimates(self) -> tuple[TargetEstimate, ...]:
        return self._estimator.estimates(self._costs, self._policy.controls.slack)

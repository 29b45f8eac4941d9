"""The limits that the vLLM plug-in applies, from step times that it has only watched."""

import random

import pytest

from slackwater.core.models import Controls
from slackwater.engine.scheduling.cost_fit import CostFit
from slackwater.engine.scheduling.cost_model import BatchShape
from slackwater.engine.scheduling.policy import StepKind
from slackwater.engine.scheduling.step_limiter import LONG_STEP, SHORT_STEP, Allowance, StepLimiter, Tokens, shape_of


def gpu_s(shape):
    """Up to 128 tokens cost as much as one."""
    return 0.008 * max(shape.tokens / 128, 1) + 2e-6 * shape.sampled + 1e-8 * shape.kv_reads


def cpu_s(shape):
    return 0.04 + 0.002 * shape.tokens + 0.0004 * shape.sampled


class Rig:
    """Always has a long queued prompt on offer. Steps take `step_s`, give or take 5%."""

    def __init__(self, step_s, **controls):
        self.limiter = StepLimiter(in_graphs=True)
        self.step_s, self.now, self.draw = step_s, 0.0, random.Random(0)
        self.limiter.policy.controls = Controls(**controls)

    def run(self, steps, streams=0):
        """The mean time and queued tokens of a step, in the second half."""
        live, history = shape_of([Tokens(100, 1, 1)] * streams), []
        for _ in range(steps):
            kind = self.limiter.next_step(self.now, has_sync=streams > 0, has_queued=True)
            tokens = self.limiter.allowance(self.now, kind, live, [], [Tokens(0, 100_000, 1)]).prefill_tokens
            shape, launched_at = live.plus(0, tokens, False), self.now
            step = self.limiter.record_launch(kind, shape, live)
            self.now += self.step_s(shape) * self.draw.uniform(0.95, 1.05)
            self.limiter.record_end(step, launched_at, self.now, has_sync=streams > 0, has_queued=True, timed=True)
            history.append((self.now - launched_at, tokens))
        return [sum(column) / len(column) for column in zip(*history[steps // 2 :], strict=True)]


@pytest.mark.parametrize("step_s", [gpu_s, cpu_s])
def test_the_fit_predicts_other_steps_in_spite_of_a_slow_first_one(step_s):
    fit, draw = CostFit(), random.Random(0)

    def any_shape():
        decodes = draw.choice([1, 2, 8, 30, 100])
        return BatchShape().plus_decodes(decodes, 500 * decodes).plus(0, draw.choice([0, 0, 20, 150, 900]), False)

    fit.observe(BatchShape(8, 1), 5.0)
    for _ in range(400):
        fit.observe(shape := any_shape(), step_s(shape) * draw.uniform(0.95, 1.05))
    others = [any_shape() for _ in range(100)]
    assert all(0.8 < fit.model.predict_s(shape) / step_s(shape) < 1.2 for shape in others)


@pytest.mark.parametrize("step_s", [gpu_s, cpu_s])
def test_queued_steps_are_long_until_live_traffic_comes(step_s):
    rig, shortest_s = Rig(step_s), step_s(BatchShape(1, 1))
    assert rig.run(80)[0] / shortest_s == pytest.approx(LONG_STEP, rel=0.2)
    rig.run(20, streams=1)
    assert rig.run(80)[0] / shortest_s == pytest.approx(SHORT_STEP, rel=0.15)


@pytest.mark.parametrize(("step_s", "least_tokens"), [(gpu_s, 60), (cpu_s, 0.7)])
def test_live_steps_stay_within_slack_on_a_server_that_has_never_been_idle(step_s, least_tokens):
    seconds, tokens = Rig(step_s).run(1000, streams=4)
    assert seconds < 1.06 * step_s(BatchShape(4, 4, 400)) and tokens > least_tokens


@pytest.mark.parametrize(("step_s", "target_ms"), [(gpu_s, 25), (cpu_s, 150)])
def test_live_steps_fill_up_to_the_target(step_s, target_ms):
    assert 0.9 < 1000 * Rig(step_s, token_target_ms=target_ms).run(400, streams=4)[0] / target_ms < 1.01


def test_decodes_go_before_prefill_and_a_queued_step_is_never_empty():
    rig = Rig(cpu_s)
    assert rig.limiter.allowance(0, StepKind.QUEUED, BatchShape(), [], [Tokens(0, 50, 1)]) == Allowance(0, 1)
    rig.run(80)
    many = [Tokens(10, 1, 1)] * 5000
    decodes, prefill_tokens = rig.limiter.allowance(rig.now, StepKind.QUEUED, BatchShape(), many, [Tokens(0, 50, 1)])
    assert 0 < decodes < 5000 and not prefill_tokens

"""Queued work beside live streams that never stop, on a clock that follows a device's cost table."""

from statistics import mean

import numpy as np
import pytest

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.outputs import ModelRunnerOutput, Sample
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.policy import StepKind
from slackwater.engine.scheduling.scheduler import Scheduler
from tests.engine.harness import FixedCosts, request


def with_graphs():
    """Tokens are free within a graph's size, and the jump from 8 to 9 costs 12%."""
    return FixedCosts(
        [1, 8, 9, 64, 65, 256], [0.01, 0.01, 0.0112, 0.0112, 0.02, 0.04], [0.0] * 6, 0, 0, graph_tokens=64
    )


def like_a_cpu():
    return FixedCosts([1, 4, 192], [0.02, 0.026, 0.402], [0.0] * 3, 0, 0)


class Device:
    def __init__(self, costs, streams, *, slower=1.0, real=None, **controls):
        """Real steps take `slower` times what the table `real` says, which is the scheduler's own by default."""
        self.real = real or costs
        self.scheduler = Scheduler(BlockManager(2000), costs, slots=16)
        self.scheduler.policy.controls = Controls(min_share=0, **controls)
        self.streams, self.slower, self.now, self.items = streams, slower, 0.0, 0
        self.token_times, self._ids = {}, iter(range(10**9))

    def add(self, tier, new_tokens):
        id = next(self._ids)
        self.scheduler.add_request(request(id, range(id, id + 24), new_tokens, tier))
        if tier is Tier.SYNC:
            self.token_times[id] = []

    def run(self, steps):
        scheduler = self.scheduler
        for _ in range(steps):
            while len(scheduler.sync) < self.streams:
                self.add(Tier.SYNC, 60 + len(self.token_times) % 7)
            while len(scheduler.queued) < 20:
                self.add(Tier.BATCH, 16)
            output = scheduler.schedule(self.now)
            seconds = self.slower * self.real.predict_s(output.shape)
            self.now += seconds
            scheduler.advance(output)
            scheduler.record_time(output, seconds)
            scheduler.policy.record(output.kind, seconds, seconds * scheduler.queued_share(output), had_queued=True)
            result = ModelRunnerOutput([Sample(0) for chunk in output.chunks if chunk.sampling])
            for token in scheduler.update_from_output(output, result, seconds)[0]:
                self.token_times.get(token.request_id, []).append(self.now)
                self.items += bool(token.finish_reason) and token.request_id not in self.token_times
        return self

    @property
    def per_token_s(self):
        """Of each live request that has run for a while."""
        return [mean(np.diff(times)) for times in self.token_times.values() if len(times) > 30]

    @property
    def queued_rate(self):
        return self.scheduler.computed_tokens[Tier.BATCH] / self.now


def test_saved_slack_pays_for_the_jump_to_a_larger_graph_and_no_request_pays_more_than_its_slack():
    alone, beside = (Device(with_graphs(), 8, slack=slack).run(1500) for slack in (0, 0.05))
    assert alone.items == 0 and beside.items > 50
    assert len(beside.per_token_s) == len(alone.per_token_s)
    assert all(ours <= 1.05 * theirs for ours, theirs in zip(beside.per_token_s, alone.per_token_s, strict=True))


def test_a_table_that_takes_queued_tokens_for_free_is_corrected_by_the_clock():
    optimistic = FixedCosts([1, 8, 192], [0.026, 0.026, 0.402], [0.0] * 3, 0, 0)
    alone, beside = (Device(optimistic, 4, real=like_a_cpu(), slack=slack).run(2000) for slack in (0, 0.05))
    assert beside.items > 0 and np.median(beside.per_token_s) <= 1.06 * np.median(alone.per_token_s)


def test_a_device_without_graphs_saves_no_slack():
    device = Device(like_a_cpu(), 1, slack=0.05).run(1)
    beside_the_prompt = device.scheduler.computed_tokens[Tier.BATCH]
    assert device.run(58).scheduler.computed_tokens[Tier.BATCH] == beside_the_prompt


@pytest.mark.parametrize(("costs", "controls"), [(with_graphs, {}), (like_a_cpu, {"token_target_ms": 60})])
def test_a_suspended_step_does_not_keep_its_sequences_out_for_good(costs, controls):
    device = Device(costs(), streams=0, **controls).run(4)
    suspended = device.scheduler.schedule(device.now)
    assert suspended.kind is StepKind.QUEUED and len(suspended.chunks) == 16
    device.scheduler.suspend(suspended)
    device.streams, before = 1, device.items
    assert device.run(300).items - before > 16


def test_a_suspended_step_is_kept_through_a_short_live_request():
    device = Device(like_a_cpu(), streams=0)
    device.run(1).scheduler.suspend(suspended := device.scheduler.schedule(device.now))
    device.streams = 1
    assert device.run(30).scheduler.suspended is suspended


@pytest.mark.parametrize("slower", [1.0, 1.3])
def test_queued_work_fills_live_steps_up_to_the_target_though_steps_are_slower_than_predicted(slower):
    pace_s = mean(Device(like_a_cpu(), 4, slower=slower, slack=0).run(500).per_token_s)
    device = Device(like_a_cpu(), 4, slower=slower, token_target_ms=3000 * pace_s).run(1000)
    assert 0.9 <= np.median(device.per_token_s) / (3 * pace_s) <= 1.02
    assert device.queued_rate > 0.5 * Device(like_a_cpu(), 0, slower=slower).run(300).queued_rate


def test_a_target_that_live_work_alone_misses_leaves_the_slack_as_it_was():
    rates = [Device(like_a_cpu(), 4, slack=0.5, token_target_ms=target).run(300).queued_rate for target in (None, 1)]
    assert rates[0] == rates[1] > 0


def test_the_estimate_of_what_a_target_would_buy_is_near_what_it_buys():
    device = Device(like_a_cpu(), 4)
    assert device.scheduler.target_estimates() == ()
    token_ms, rate = device.run(40).scheduler.target_estimates()[3]
    assert token_ms == pytest.approx(3 * 26)
    assert Device(like_a_cpu(), 4, token_target_ms=token_ms).run(1000).queued_rate == pytest.approx(rate, rel=0.2)

import itertools
import pickle
from collections import Counter
from dataclasses import replace

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import BLOCK_TOKENS, Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.forward_pass import ForwardPass, fuse
from slackwater.engine.inputs import Abort
from slackwater.engine.outputs import ModelRunnerOutput, Sample
from slackwater.engine.scheduling.block_manager import SESSION_S, BlockManager
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind
from slackwater.engine.scheduling.scheduler import Scheduler
from tests.engine.harness import EchoRunner, Rig, cost_model, expected_answer, request

SYNC = Tier.SYNC


def prompt(seed, length):
    return [(seed * 7 + position * position) % 50 + 50 * seed for position in range(length)]


class CrampedRunner(EchoRunner):
    """Runs out of memory in the middle of any step of more than `room` tokens."""

    room = 1000

    def prepare_step(self, output, states):
        def allocate():
            if output.num_tokens > self.room:
                raise torch.OutOfMemoryError

        forward = super().prepare_step(output, states)
        forward.segments.insert(1, allocate)
        return forward


def test_running_out_of_memory_makes_steps_smaller_for_a_while_and_costs_no_sequence():
    rig = Rig(runner := CrampedRunner())
    runner.room = 5
    rig.post(*(request(id, prompt(id, 70), 9, tier) for id, tier in enumerate([Tier.BATCH, SYNC, Tier.BATCH])))
    rig.drain()
    assert [rig.tokens[id] for id in range(3)] == [expected_answer(prompt(id, 70), 9) for id in range(3)]
    runner.room = 1000
    rig.post(request(3, prompt(3, 8), 500))
    rig.drain()
    rig.post(request(4, prompt(4, 64), 1))
    rig.drain()
    assert runner.steps[-1] == [(4, 64)]


def test_with_no_memory_at_all_a_sync_request_is_refused_and_a_queued_one_waits():
    rig = Rig(runner := CrampedRunner())
    runner.room = 0
    rig.post(request(1, prompt(1, 40), 4), request(2, prompt(2, 40), 4, SYNC))
    rig.step(30)
    assert (rig.refused, rig.tokens) == ([2], {})
    runner.room = 1000
    rig.drain()
    assert rig.tokens == {1: expected_answer(prompt(1, 40), 4)}
    assert rig.scheduler.block_manager.num_free == 64


@pytest.mark.parametrize("limit", [{"slots": 2, "blocks": 200}, {"slots": 8, "blocks": 128}], ids=["slots", "blocks"])
def test_a_sync_request_starts_at_the_next_step_though_queued_work_holds_everything(limit):
    rig = Rig(**limit, largest=512)
    rig.post(request(1, prompt(1, 2000), 48), request(2, prompt(2, 2000), 48))
    while len(rig.tokens[2]) < 20:
        rig.step()
    rig.post(request(3, prompt(3, 64), 4, SYNC))
    rig.step()
    assert rig.runner.steps[-1][0] == (3, 64)
    rig.drain()
    assert rig.tokens[2] == expected_answer(prompt(2, 2000), 48)
    assert rig.finished[2].cached_tokens == 0


def test_preempted_work_keeps_its_tokens_and_resumes_first():
    rig = Rig(slots=1, blocks=4)
    rig.post(*(request(id, prompt(id, 10), 100) for id in range(3)))
    for id in range(10, 30):
        rig.step(10)
        rig.post(request(id, prompt(id, 100), 2, SYNC))
    rig.drain()
    assert [id for id in rig.finished if id < 3] == [0, 1, 2]
    assert rig.tokens[0] == expected_answer(prompt(0, 10), 100)
    assert 0 < rig.scheduler.recomputed_tokens == rig.scheduler.computed_tokens[Tier.BATCH] - 3 * (10 + 99)


@pytest.mark.parametrize(("slack", "most_tokens"), [(0, 1), (0.05, 3), (0.5, 8)])
def test_queued_tokens_join_a_sync_step_only_within_the_slack(slack, most_tokens):
    rig = Rig(blocks=400, slots=64)
    rig.post(Controls(slack=slack), *(request(id, prompt(id, 2000), 5) for id in range(1, 201)))
    rig.post(request(0, prompt(0, 64), 30, SYNC))
    rig.step(30)
    assert 0 in rig.finished
    assert rig.runner.steps[0] == [(0, 64)]
    assert max(sum(count for _, count in step) for step in rig.runner.steps[1:]) == most_tokens


def test_a_queued_step_is_preempted_between_layers_and_goes_on_where_it_stopped():
    rig = Rig(slots=1)
    rig.post(Controls(slack=0), request(1, prompt(1, 40), 1))
    rig.post(request(2, prompt(2, 9), 1, SYNC), after_polls=1)
    rig.step()
    assert (rig.runner.layers_run, rig.finished) == (1, {})
    rig.drain()
    assert list(rig.finished) == [2, 1]
    assert rig.runner.layers_run == 2 * EchoRunner.LAYERS


def test_a_pause_stops_queued_work_in_mid_step_and_sync_work_goes_on():
    rig = Rig()
    rig.post(request(1, prompt(1, 40), 3))
    rig.post(Controls(paused=True), after_polls=1)
    rig.post(request(2, prompt(2, 9), 3, SYNC), after_polls=5)
    rig.step(20)
    assert (list(rig.finished), rig.tokens[1]) == ([2], [])
    rig.post(Controls())
    rig.drain()
    assert rig.tokens[1] == expected_answer(prompt(1, 40), 3)


def test_flex_goes_ahead_of_batch_items_that_hold_every_slot_and_behind_sync_work():
    rig = Rig(slots=2)
    rig.post(*(request(id, prompt(id, 8), 500) for id in range(4)))
    rig.step(3)
    rig.post(request(4, prompt(4, 200), 2, Tier.FLEX), request(5, prompt(5, 100), 1, SYNC))
    rig.step(12)
    assert list(rig.finished) == [5, 4]
    assert rig.tokens[4] == expected_answer(prompt(4, 200), 2)


def test_flex_calls_that_wait_for_a_slot_do_not_hold_up_batch_items():
    rig = Rig(slots=2)
    rig.post(*(request(id, prompt(id, 8), 500, Tier.FLEX) for id in range(4)), request(4, prompt(4, 8), 3))
    rig.step(5)
    assert (list(rig.finished), set(rig.tokens)) == ([4], {0, 1, 4})


def test_queued_work_yields_to_another_engine_on_the_device(tmp_path):
    ours, theirs = Rig(shared_state_dir=tmp_path), Rig(shared_state_dir=tmp_path)
    theirs.shared_state.engine_index = 1  # Indices are held by locks, which a process cannot hold against itself.
    theirs.post(request(1, prompt(1, 9), 3, SYNC))
    ours.post(request(1, prompt(1, 9), 1))
    theirs.step()
    ours.step(5)
    assert ours.runner.steps == []
    theirs.step(3)
    ours.step()
    assert 1 in ours.finished
    assert ours.shared_state.busy_s == theirs.shared_state.busy_s > 0


def test_a_prefix_is_computed_once_when_its_requests_arrive_together():
    rig = Rig(slots=16, largest=100)
    shared = prompt(0, 5 * BLOCK_TOKENS)
    rig.post(*(request(id, shared + prompt(id, 7), 1) for id in range(1, 11)))
    rig.drain()
    assert sum(count for step in rig.runner.steps for _, count in step) == len(shared) + 10 * 7
    assert [rig.finished[id].cached_tokens for id in range(1, 11)] == [0] + [len(shared)] * 9


def test_one_account_never_hits_the_cache_of_another():
    rig = Rig()
    for id, salt in enumerate([b"a", b"b", b"a"]):
        rig.post(request(id, prompt(0, 70), 1, salt=salt))
        rig.drain()
    assert [token.cached_tokens for token in rig.finished.values()] == [0, 0, 64]


class Clocked:
    """The scheduler alone, on a clock that follows its own cost model."""

    def __init__(self, controls, blocks=16, slots=4):
        self.scheduler = Scheduler(BlockManager(blocks), cost_model(), slots)
        self.scheduler.policy.controls = controls
        self.now = 0.0
        self._ids = itertools.count()

    def add(self, *arguments):
        self.scheduler.add_request(request(id := next(self._ids), *arguments))
        return self.scheduler.sequences[id]

    def step(self):
        scheduler, had_queued = self.scheduler, self.scheduler.has_queued
        output = scheduler.schedule(self.now)
        seconds = scheduler.cost_model.predict_s(output.shape)
        self.now += seconds
        scheduler.policy.record(output.kind, seconds, seconds * scheduler.queued_share(output), had_queued=had_queued)
        scheduler.advance(output)
        samples = [Sample(0) for chunk in output.chunks if chunk.sampling]
        scheduler.update_from_output(output, ModelRunnerOutput(samples), seconds)
        return output, seconds

    def drain(self):
        while self.scheduler.sequences:
            self.step()


@pytest.mark.parametrize(("quiet_s", "cached_tokens"), [(0, 4 * BLOCK_TOKENS), (SESSION_S + 1, 0)])
def test_queued_work_spares_the_prefix_of_a_live_session(quiet_s, cached_tokens):
    rig = Clocked(Controls())
    rig.add(prompt(0, 130), 1, SYNC)
    rig.drain()
    rig.now += quiet_s
    for seed in range(1, 9):
        rig.add(prompt(seed, 150), 4)
    rig.drain()
    again = rig.add(prompt(0, 140), 1, SYNC)
    rig.drain()
    assert again.cached_tokens == cached_tokens


@pytest.mark.parametrize("min_share", [0, 0.05, 0.2])
def test_under_endless_sync_load_the_queue_gets_its_minimum_share_after_the_wait(min_share):
    rig = Clocked(Controls(slack=0, min_share=min_share, max_wait_s=100), blocks=28, slots=1)
    item = rig.add(prompt(9999, 40), 600)
    queued_s, first_at, tokens = 0, None, 0
    while rig.now < 2100:
        if len(rig.scheduler.sync) < 2:
            rig.add(prompt(int(rig.now), 200), 20, SYNC)
        output, seconds = rig.step()
        if output.chunks[0].request_id == item.id:
            queued_s, first_at, tokens = queued_s + seconds, first_at or rig.now, tokens + output.num_tokens
    assert queued_s / 2000 == pytest.approx(min_share, rel=0.05)
    assert first_at is None or 100 <= first_at < 120
    assert tokens == item.computed, "its KV was kept, so nothing was computed twice"


def test_the_minimum_share_outlasts_short_pauses_and_the_gaps_between_items():
    controls = Controls(slack=0, max_wait_s=100)
    rig, queued_s = Clocked(controls), 0
    for step in range(2000):
        rig.scheduler.policy.controls = replace(controls, paused=step % 50 == 0)
        if not rig.scheduler.sync:
            rig.add([1], 20, SYNC)
        if not rig.scheduler.queued and step % 3 == 0:
            rig.add([2], 3)
        output, seconds = rig.step()
        queued_s += seconds * (output.kind is StepKind.MIN_SHARE)
    assert queued_s / rig.now > 0.04


class LateMasks(EchoRunner):
    """Now and then a request's grammar mask is late, by up to three turns of the loop."""

    def __init__(self):
        super().__init__()
        self.turn, self._deferred = 0, {}

    def has_mask(self, id):
        return self.turn >= self._deferred[id][0]

    def prepare_step(self, output, states):
        samples = []

        def sample_deferred():
            self._last_sampled = {each.request_id: self._deferred.pop(each.request_id)[1] for each in output.chunks}
            samples.extend(map(Sample, self._last_sampled.values()))

        def defer_some():
            samples.extend(forward.result().samples)
            for row, chunk in enumerate(chunk for chunk in output.chunks if chunk.sampling):
                id = chunk.request_id
                if id in self._deferred or (id % 2 and chunk.stop % 5 == 0):
                    self._deferred.setdefault(id, (self.turn + chunk.stop % 4, self._last_sampled[id]))
                    samples[row], self._last_sampled[id] = None, 999

        forward = super().prepare_step(output, states)
        segments = [*forward.segments[:-1], fuse(forward.segments[-1], defer_some)]
        return ForwardPass(segments if output.num_tokens else [sample_deferred], lambda: ModelRunnerOutput(samples))


def test_a_queued_item_whose_mask_was_late_goes_on_beside_a_stream_that_never_stops():
    scheduler = Scheduler(BlockManager(64), cost_model(), 4, (runner := LateMasks()).has_mask)
    rig = Rig(runner, scheduler=scheduler)
    rig.post(Controls(slack=3), request(0, prompt(0, 4), 500, SYNC), request(1, prompt(1, 4), 12))
    for runner.turn in range(40):
        rig.step()
    assert list(rig.finished) == [1] and rig.tokens[1] == expected_answer(prompt(1, 4), 12)


requests = st.tuples(
    st.sampled_from([SYNC, SYNC, Tier.FLEX, Tier.BATCH, Tier.BATCH, Tier.BATCH]),
    st.sampled_from([b"a", b"a", b"b"]),
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 13, 32, 64])), min_size=1, max_size=3),
    st.integers(1, 60),
)
controls = st.builds(
    Controls,
    paused=st.sampled_from([False, False, True]),
    slack=st.sampled_from([0, 0.05, 3]),
    min_share=st.sampled_from([0, 0.3]),
    max_wait_s=st.just(0),
)
events = st.tuples(requests | requests | controls | st.builds(Abort, st.integers(0, 20)), *[st.integers(0, 4)] * 2)


@pytest.mark.parametrize("late", [False, True])
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(events, min_size=5, max_size=30), st.integers(8, 20), st.integers(1, 5), st.sampled_from([8, 50, 200]))
def test_any_traffic_finishes_correctly_with_sync_first_and_no_block_lost(late, events, blocks, slots, largest):
    scheduler = Scheduler(BlockManager(blocks), cost_model(largest), slots, (runner := LateMasks()).has_mask)
    rig = Rig(runner, late=late, scheduler=scheduler)
    schedule, sent, aborted = scheduler.schedule, {}, set()
    manager, policy = scheduler.block_manager, scheduler.policy

    def checked_schedule(*args, **kwargs):
        runner.turn += 1
        output = schedule(*args, **kwargs)
        users = Counter(block for one in scheduler.sync + scheduler.queued for block in one.block_table)
        assert users == {index: block.ref_count for index, block in enumerate(manager.blocks) if block.ref_count}
        assert len(users) + manager.num_free == blocks
        for chunk in output.chunks if output else ():
            assert all(users[block] == 1 for block in chunk.block_table[chunk.start // BLOCK_TOKENS :])
        assert output is None or output.num_tokens <= largest
        awaits_mask = any(one.sync for one in scheduler._deferred) or (output and not output.num_tokens)
        if scheduler.sync and not (policy._share.starved or awaits_mask):
            assert output.sync_shape.tokens, "a sync request waits while the device does something else"
            limit_s = scheduler.cost_model.predict_s(output.sync_shape) * (1 + policy.controls.slack)
            assert scheduler.cost_model.predict_s(output.shape) <= limit_s
        return output

    scheduler.schedule = checked_schedule
    for id, (event, after_polls, steps) in enumerate(events):
        if isinstance(event, Abort):
            aborted.add(event.request_id)
        elif not isinstance(event, Controls):
            tier, salt, parts, new_tokens = event
            tokens = [token for part in parts for token in prompt(*part)]
            answer, stops = expected_answer(tokens, new_tokens), frozenset(range(id % 3 * 4))
            sent[id] = tokens, next((at + 1 for at, token in enumerate(answer) if token in stops), new_tokens)
            event = request(id, tokens, new_tokens, tier, salt)
            event.alone, event.stop_token_ids = tier is Tier.BATCH and new_tokens % 7 == 0, stops
        rig.post(event, after_polls=after_polls)
        rig.step(steps)
    rig.post(Controls(), after_polls=5)
    rig.drain()

    assert manager.num_free == blocks
    for id in sent.keys() - aborted:
        assert rig.tokens[id] == expected_answer(*sent[id])
        assert rig.finished[id].cached_tokens < len(sent[id][0])


def test_with_a_late_executor_a_step_is_scheduled_during_the_one_before_and_a_stop_wastes_one_token():
    rig, answer = Rig(late=True), expected_answer(range(5), 9)
    stopping = request(1, range(5), 9)
    stopping.stop_token_ids = frozenset({answer[2]})
    rig.post(Controls(slack=0), request(0, range(31), 9), stopping)
    rig.step()
    assert [chunk.request_id for chunk in rig.engine._next.output.chunks] == [0, 1]
    rig.post(request(2, range(3), 1, Tier.SYNC))
    rig.drain()
    assert rig.runner.steps[1:6] == [[(2, 3)], *[[(0, 1), (1, 1)]] * 3, [(0, 1)]]
    assert (rig.tokens[0], rig.tokens[1]) == (expected_answer(range(31), 9), answer[:3])
    assert rig.executor.submitted_early > 3


def test_a_step_survives_a_round_trip_through_bytes_and_refers_to_no_scheduler_state():
    rig = Clocked(Controls(slack=9))
    rig.scheduler.add_request(request(7, prompt(0, 40), 5, SYNC, repetition_penalty=1.2, logit_bias={3: 1.0}, seed=5))
    rig.add(prompt(1, 90), 5)
    rig.step()
    output, _ = rig.step()
    sent = pickle.dumps(output)
    rig.drain()
    assert pickle.loads(sent) == output, "the step changed when its sequences moved on"
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(output), type=SchedulerOutput) == output
    live, queued = output.chunks
    assert (live.start, live.token_ids, live.sampling.output_token_ids, live.sampling.seed) == (40, [0], [0], 5)
    assert queued.token_ids == prompt(1, 90)[24:87] and queued.sampling is None

"""The plug-in on vLLM's real scheduler. `test_in_vllm.py` runs this file in vLLM's environment."""

import random
import statistics
import subprocess
import sys

import pytest
import vllm
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler

from slackwater.core import vllm_plugin as protocol
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.scheduling.policy import EXPECT_LIVE_S
from slackwater.engine.scheduling.step_limiter import LONG_STEP, SHORT_STEP
from tests.engine.vllm_plugin.engine import Engine

both_loops = pytest.mark.parametrize("overlaps", [False, True], ids=["in turn", "overlapped"])


def run(engine, seconds, *, streams=0, backlog=0):
    """Keeps that many live streams and queued items going, and gives the steps."""
    first, until = len(engine.steps), engine.now + seconds
    while engine.now < until:
        open_requests = engine.scheduler.requests.values()
        live = sum(each.priority == 0 for each in open_requests)
        for _ in range(backlog - (len(open_requests) - live)):
            engine.add(Tier.BATCH, 100, 8 + len(engine.requests) % 20)
        for _ in range(streams - live):
            engine.add(Tier.SYNC, 20, 100 + len(engine.requests) % 20)
        engine.step()
    return engine.steps[first:]


def finish(engine):
    for _ in range(20_000):
        if not engine.has_work:
            return
        engine.step()
    raise AssertionError("the scheduler is stuck")


def queued_per_s(steps):
    return sum(step.queued_tokens for step in steps) / sum(step.seconds for step in steps)


@both_loops
@pytest.mark.parametrize("policy", ["priority", "fcfs"])
@pytest.mark.parametrize("seed", range(12))
def test_every_request_gets_its_own_answer_whatever_arrives_and_however_little_room_there_is(seed, policy, overlaps):
    draw = random.Random(seed)
    blocks = draw.choice([12, 30, 500])
    engine = Engine(
        blocks=blocks, slots=draw.choice([1, 2, 5, 32]), policy=policy, overlaps=overlaps, max_loras=seed % 3
    )
    requests = []
    for _ in range(300):
        event = draw.random()
        if event < 0.2:
            tier, prompt, output = draw.choice(list(Tier)), draw.randint(1, 200), draw.randint(1, 40)
            adapter = draw.randrange(4) if seed % 3 else 0
            requests.append(engine.add(tier, prompt, output, draw.choice([None, None, 1, 2]), adapter=adapter))
        elif event < 0.22 and requests:
            engine.abort(requests.pop(draw.randrange(len(requests))))
        elif event < 0.25:
            controls = Controls(
                paused=draw.random() < 0.3,
                slack=draw.choice([0, 0.05, 1]),
                min_share=draw.choice([0, 0.3]),
                max_wait_s=0.2,
                token_target_ms=draw.choice([None, 60]),
            )
            engine.send_controls(protocol.encode(controls))
        else:
            engine.step()
    engine.steer()
    finish(engine)
    assert all(map(engine.is_right, requests))
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1
    assert sum(not (step.live_tokens or step.queued_tokens) for step in engine.steps) < len(engine.steps) / 3


@both_loops
def test_with_no_slack_queued_requests_wait_out_a_live_one_and_compute_no_token_twice(overlaps):
    (engine := Engine(overlaps=overlaps)).steer(slack=0, min_share=0)
    queued = [engine.add(Tier.BATCH, 100, 40) for _ in range(8)]
    while not all(each.num_output_tokens for each in queued):
        engine.step()
    before, live = len(engine.steps), engine.add(Tier.SYNC, 50, 30)
    finish(engine)
    beside = engine.steps[before + overlaps :][:30]
    assert [(step.live_tokens, step.queued_tokens) for step in beside] == [(50, 0)] + [(1, 0)] * 29
    assert all(map(engine.is_right, [live, *queued]))
    assert [engine.computed[each.request_id] for each in queued] == [100 + 39] * 8


@both_loops
@pytest.mark.parametrize("policy", ["priority", "fcfs"])
@pytest.mark.parametrize("room", [{"slots": 4}, {"blocks": 17}])
def test_a_live_request_takes_the_slot_or_the_blocks_of_a_queued_one_in_the_next_step(room, policy, overlaps):
    engine = Engine(policy=policy, overlaps=overlaps, **room)
    queued = [engine.add(Tier.BATCH, 97, 30) for _ in range(8)]
    while sum(bool(each.num_output_tokens) for each in queued) < 4:
        engine.step()
    before, live = len(engine.steps), engine.add(Tier.SYNC, 200, 60)
    finish(engine)
    assert engine.steps[before + overlaps].live_tokens == 200
    assert not live.num_preemptions and any(each.num_preemptions for each in queued)
    assert all(map(engine.is_right, [live, *queued]))


@both_loops
def test_beside_steady_streams_the_queue_gets_its_slack_or_its_target_and_no_more(overlaps):
    engine = Engine(overlaps=overlaps)
    alone_s = statistics.mean(step.seconds for step in run(engine, 5, streams=4))
    steps = run(engine, 20, streams=4, backlog=40)
    assert statistics.mean(step.seconds for step in steps) < 1.06 * alone_s and queued_per_s(steps) > 150

    status = engine.steer(token_target_ms=60)
    assert status.slots == 64 and 0.03 < status.queued_s / 20 < 0.06 and len(status.target_estimates) > 1
    steps = run(engine, 20, streams=4, backlog=40)[50:]
    assert 0.05 < statistics.mean(step.seconds for step in steps) < 0.061 and queued_per_s(steps) > 2800


@pytest.mark.parametrize("graphs", [True, False])
def test_slack_that_is_too_little_for_one_token_is_saved_up_only_in_cuda_graphs(graphs):
    engine = Engine(lambda tokens, sampled: 0.03 + 0.004 * tokens, graphs=graphs)
    engine.steer(min_share=0)
    run(engine, 10, streams=0, backlog=4)
    steps = run(engine, 20, streams=1, backlog=4)
    assert any(step.live_tokens and step.queued_tokens for step in steps) == graphs


@both_loops
def test_steps_of_only_queued_work_are_short_while_live_traffic_is_expected(overlaps):
    engine = Engine(lambda tokens, sampled: 0.02 + 0.001 * tokens, overlaps=overlaps, slots=256)
    one_token_s = 0.021
    quiet = run(engine, 30, backlog=256)
    assert 0.7 * LONG_STEP < statistics.median(step.seconds for step in quiet[-20:]) / one_token_s < 1.1 * LONG_STEP
    live = engine.add(Tier.SYNC, 20, 2)
    while not live.is_finished():
        engine.step()
    expecting = run(engine, EXPECT_LIVE_S - 5, backlog=256)
    assert 0.9 * SHORT_STEP < max(step.seconds for step in expecting) / one_token_s < 1.1 * SHORT_STEP


@both_loops
def test_a_starved_queue_gets_its_minimum_share_even_if_live_streams_want_every_slot(overlaps):
    (engine := Engine(slots=4, overlaps=overlaps)).steer(slack=0, min_share=0.2, max_wait_s=5)
    assert not queued_per_s(run(engine, 4, streams=6, backlog=4))
    run(engine, 6, streams=6, backlog=4)
    steps = run(engine, 30, streams=6, backlog=4)
    assert 0.15 < sum(step.seconds for step in steps if step.queued_tokens) / 30 < 0.25


@both_loops
def test_a_prompt_that_cannot_be_cut_runs_in_a_longer_step(overlaps):
    engine = Engine(chunked_prefill=False, overlaps=overlaps)
    queued = [engine.add(Tier.BATCH, 1500, 3) for _ in range(3)]
    finish(engine)
    assert all(map(engine.is_right, queued))


def test_no_chunk_of_a_long_live_prompt_shares_its_step():
    (engine := Engine()).steer(token_target_ms=5000)
    run(engine, 5, backlog=8)
    engine.scheduler.max_num_scheduled_tokens = 500
    live, before = engine.add(Tier.SYNC, 1900, 1), len(engine.steps)
    while not live.is_finished():
        engine.step()
    assert [step[:2] for step in engine.steps[before:]] == [(500, 0)] * 3 + [(400, 0)]


def test_vllm_waits_for_live_streams_before_it_sleeps_although_the_queue_is_paused():
    (engine := Engine()).steer(paused=True)
    live, *_ = [engine.add(tier, 20, 10) for tier in (Tier.SYNC, Tier.BATCH, Tier.BATCH)]
    engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    finish(engine)
    assert engine.is_right(live)


def test_flex_goes_before_older_batch_items():
    engine = Engine(slots=1, policy="fcfs")
    batch, flex = engine.add(Tier.BATCH, 10, 5), engine.add(Tier.FLEX, 10, 5)
    finish(engine)
    assert list(engine.endings) == [flex.request_id, batch.request_id]


@both_loops
def test_a_pause_lets_the_loop_sleep_and_keeps_the_blocks(overlaps):
    engine = Engine(overlaps=overlaps)
    queued = [engine.add(Tier.BATCH, 100, 40) for _ in range(4)]
    while not queued[0].num_output_tokens:
        engine.step()
    engine.steer(paused=True)
    live = engine.add(Tier.SYNC, 20, 50)
    finish(engine)
    assert engine.is_right(live) and not any(each.is_finished() for each in queued)
    engine.steer()
    finish(engine)
    assert all(map(engine.is_right, queued)) and {engine.computed[each.request_id] for each in queued} == {139}


@pytest.mark.parametrize("text", [None, "", "[]", '{"slack": -1, "paused": true}', '{"paused": "yes"}', 7])
def test_controls_that_cannot_be_read_change_nothing(text):
    engine = Engine()
    control, queued = engine.send_controls(text), engine.add(Tier.BATCH, 10, 5)
    finish(engine)
    assert engine.is_right(queued) and protocol.decode_status(engine.endings[control.request_id].stop_reason)


@both_loops
def test_on_an_untested_version_it_says_so_and_gives_vllms_own_scheduler(overlaps, monkeypatch):
    warnings = []
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    monkeypatch.setattr("slackwater.engine.vllm_plugin.log.warning", lambda text, *args: warnings.append(text % args))
    assert type(Engine(overlaps=overlaps).scheduler) is (AsyncScheduler if overlaps else Scheduler)
    assert "this is 9.0.0" in warnings[0]


def test_it_imports_nothing_that_vllm_has_not_but_slackwater():
    script = """import sys, vllm.v1.core.sched.async_scheduler
before = set(sys.modules)
import slackwater.engine.vllm_plugin
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "{'slackwater'}"

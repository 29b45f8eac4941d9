"""What one account or one request does in the engine, and what the others then get."""

from dataclasses import replace

import pytest
import torch

from slackwater.core.errors import Kind
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.encoder_scheduler import EncoderScheduler
from slackwater.engine.scheduling.scheduler import Scheduler
from tests.engine.harness import EchoRunner, FixedCosts, Rig, expected_answer, request
from tests.engine.scheduling import test_encoder_scheduler as encoders
from tests.engine.scheduling.test_scheduler import prompt

SYNC = Tier.SYNC
POISON = 13


def out_of_memory():
    raise torch.OutOfMemoryError


class PoisonedRunner(EchoRunner):
    """Runs out of memory in any step that has the request `POISON` from `position` on."""

    position = 0

    def prepare_step(self, output, states):
        def allocate():
            if any(chunk.request_id == POISON and chunk.stop > self.position for chunk in output.chunks):
                out_of_memory()

        forward = super().prepare_step(output, states)
        forward.segments.insert(0, allocate)
        return forward


@pytest.mark.parametrize("position", [0, 30, 45], ids=["at once", "in its prompt", "in its output"])
def test_an_item_that_never_fits_fails_alone_and_the_others_keep_their_steps(position):
    rig = Rig(runner := PoisonedRunner(), blocks=200, slots=16, memory_is_free=lambda: True)
    runner.position = position
    rig.post(*(request(id, prompt(id, 40), 100) for id in range(8, 16)))
    rig.drain()
    assert list(rig.ended) == [POISON] and rig.ended[POISON].kind is Kind.TOO_LARGE
    assert all(rig.tokens[id] == expected_answer(prompt(id, 40), 100) for id in range(8, 16) if id != POISON)
    assert len(runner.steps) < 170


@pytest.mark.parametrize("tier", [Tier.BATCH, SYNC])
def test_live_steps_keep_their_size_beside_a_request_that_never_fits(tier):
    rig = Rig(PoisonedRunner(), blocks=200, largest=200)
    rig.post(Controls(slack=9), request(POISON, prompt(1, 300), 5, tier))
    rig.step(50)
    rig.post(request(0, prompt(0, 2000), 3, SYNC))
    rig.step(14)
    assert 0 in rig.finished
    assert not rig.ended, "without free memory the cause may be another program, so a queued item waits"
    assert rig.refused == [POISON] * (tier is SYNC)


def test_an_encoders_item_that_never_fits_fails_alone():
    class PoisonedEncoder(encoders.EchoEncoder):
        def prepare_step(self, output, states):
            forward = super().prepare_step(output, states)
            if any(ref.request_id == POISON for ref in output.refs):
                forward.segments[0] = out_of_memory
            return forward

    rig = Rig(PoisonedEncoder(), scheduler=EncoderScheduler(100), memory_is_free=lambda: True)
    rig.post(*(encoders.request(id, [5, 5]) for id in range(10, 30)))
    rig.drain()
    assert rig.ended.pop(POISON).kind is Kind.TOO_LARGE
    assert {id: vectors[0][0] for id, vectors in rig.ended.items()} == {id: id for id in range(10, 30) if id != POISON}
    assert max(map(len, rig.runner.steps[-2:])) > 10


@pytest.mark.parametrize("other", [SYNC, Tier.FLEX])
def test_a_suspect_shares_no_step_and_the_worker_knows_whose_step_is_running(other):
    class Watching(EchoRunner):
        def prepare_step(self, output, states):
            forward = super().prepare_step(output, states)
            ids = tuple(chunk.request_id for chunk in output.chunks)
            forward.segments.insert(0, lambda: seen.add((ids, rig.live_work)))
            return forward

    rig, seen = Rig(Watching()), set()
    rig.post(Controls(slack=9, min_share=0.5, max_wait_s=0), replace(request(0, prompt(0, 9), 5), alone=True))
    rig.post(request(1, prompt(1, 9), 1500, other))
    rig.drain()
    assert seen == {((0,), False), ((1,), True)}
    assert list(rig.finished) == [0, 1]


@pytest.mark.parametrize("tier", Tier)
@pytest.mark.parametrize(
    ("limit", "length"),
    [({"slots": 4, "blocks": 999}, 8), ({"slots": 64, "blocks": 40}, 150), ({"slots": 64, "blocks": 999}, 2000)],
    ids=["slots", "blocks", "prefill time"],
)
def test_an_account_that_holds_everything_keeps_no_other_account_waiting(tier, limit, length):
    rig = Rig(**limit)
    rig.post(*(request(id, prompt(id, length), 200, tier, b"a") for id in range(1, 13)))
    rig.step(40)
    rig.post(request(0, prompt(0, 60), 3, tier, b"b"))
    rig.step(6)
    assert rig.tokens[0] == expected_answer(prompt(0, 60), 3)


@pytest.mark.parametrize("tier", Tier)
def test_accounts_take_turns_in_an_encoder_however_many_requests_each_has(tier):
    rig = encoders.encoder_rig()
    rig.post(*(encoders.request(id, [90] * 3, tier) for id in range(1, 30)))
    rig.post(replace(encoders.request(0, [40], tier), account=b"b"))
    rig.step(2)
    assert 0 in rig.ended


@pytest.mark.parametrize(
    ("step_s", "split"),
    [([14, 18, 97], True), ([5, 5, 7], False), ([10, 25, 40], False)],
    ids=["a CPU", "a GPU, where tokens are nearly free", "experts, where small steps are costly"],
)
def test_many_live_streams_of_one_account_take_turns_beside_anothers_if_that_costs_them_little(step_s, split):
    rig = Rig(scheduler=Scheduler(BlockManager(200), FixedCosts([1, 4, 33], step_s, [0] * 3, 0, 0), 32))
    rig.post(*(request(id, prompt(id, 1), 60, SYNC, b"a") for id in range(1, 33)))
    rig.step(2)
    rig.post(request(0, prompt(0, 1), 34, SYNC, b"b"))
    rig.step(34)
    assert 0 in rig.finished
    lengths = {len(rig.tokens[id]) for id in range(1, 33)}
    assert lengths <= {5, 6} if split else min(lengths) >= 35
    rig.drain()
    assert all(rig.tokens[id] == expected_answer(prompt(id, 1), 60) for id in range(1, 33))

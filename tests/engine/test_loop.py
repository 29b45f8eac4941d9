"""What the loop publishes to other engines, what it schedules early, and what it releases."""

import weakref

import pytest

from slackwater.core.errors import Failure, Kind
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.forward_pass import ForwardPass, fuse
from slackwater.engine.inputs import Abort
from slackwater.engine.outputs import ModelRunnerOutput
from tests.engine.harness import EchoRunner, Rig, expected_answer, request


def test_a_sync_step_that_is_launched_in_one_go_is_published_again_after_its_launch():
    """A launch can outlast the time for which other engines believe a publication, as when it compiles a kernel."""
    events = []

    class OneSegment(EchoRunner):
        def prepare_step(self, output, states):
            forward = super().prepare_step(output, states)
            return ForwardPass([fuse(*forward.segments, lambda: events.append("launched"))], forward.result)

    rig = Rig(OneSegment())
    rig.shared_state.publish_sync = events.append
    rig.post(request(0, range(5), 2, Tier.SYNC))
    rig.step()
    assert events == [True, "launched", True]


def test_a_suspended_step_is_not_chosen_early_since_the_queue_may_be_owed_its_share_by_then():
    rig = Rig(late=True)
    rig.post(request(0, range(5), 2))
    rig.post(request(1, range(3), 1, Tier.SYNC), after_polls=1)
    rig.step(3)
    assert rig.scheduler.suspended is not None and rig.engine._next is None and 1 in rig.finished
    rig.drain()
    assert rig.tokens[0] == expected_answer(range(5), 2)


@pytest.mark.parametrize("more_queued_work", [False, True])
def test_a_suspended_step_is_released_once_its_request_is_aborted(more_queued_work):
    rig = Rig()
    rig.post(request(0, range(5), 2))
    rig.post(request(1, range(3), 1, Tier.SYNC), after_polls=1)
    rig.step(2)
    execution = weakref.ref(rig.engine._suspended.execution)
    rig.post(Abort(0), *[request(2, range(7), 9)] * more_queued_work)
    rig.step()
    assert execution() is None


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("end", ["length", "stop", "abort", "out of memory", "grammar failure"])
def test_the_executor_forgets_a_request_however_it_ends(late, end):
    failure = Failure(Kind.INVALID_REQUEST, "The schema could not be enforced.")

    class Failing(EchoRunner):
        def prepare_step(self, output, states):
            assert 0 in states
            forward = super().prepare_step(output, states)
            fails = end == "grammar failure" and output.chunks[0].start
            return ForwardPass(forward.segments, (lambda: ModelRunnerOutput([failure])) if fails else forward.result)

    rig, one = Rig(Failing(), late=late), request(0, range(5), 4, Tier.SYNC)
    one.grammar = "start: /.*/"
    if end == "stop":
        one.stop_token_ids = frozenset(expected_answer(range(5), 2)[1:])
    rig.post(one)
    while not rig.tokens[0]:
        rig.step()
    if end == "abort":
        rig.post(Abort(0))
    if end == "out of memory":
        rig.engine._launch = no_memory
    rig.drain()
    assert not (rig.executor._states or rig.scheduler.sequences or rig.scheduler.blocks_in_use or rig.engine._next)
    assert rig.ended == ({0: failure} if end == "grammar failure" else {})
    assert rig.refused == [0] * (end == "out of memory")


def no_memory(step):
    raise MemoryError


def test_a_late_executor_gets_each_step_before_the_last_ones_result_is_read():
    rig = Rig(late=True)
    rig.post(request(0, range(5), 6))
    rig.step()
    launched_at_each_output = []
    send, rig.send = rig.send, lambda output: (launched_at_each_output.append(len(rig.executor.launched)), send(output))
    rig.drain()
    assert launched_at_each_output == [1] * 5 + [0] and rig.tokens[0] == expected_answer(range(5), 6)


def test_an_item_that_may_kill_the_engine_shares_the_device_with_no_other_step():
    rig, suspect, mixed = Rig(late=True), request(0, range(5), 6), []
    suspect.alone = True

    def record(_):
        kinds = {execution for execution, _ in rig.executor.launched}
        mixed.append(len(kinds) > 1)

    rig.shared_state.add_busy = record
    rig.post(suspect, request(1, range(7), 6))
    rig.drain()
    assert mixed and not any(mixed) and rig.tokens[0] == expected_answer(range(5), 6)


def test_a_step_is_not_resumed_if_the_one_before_ended_one_of_its_requests():
    """It would write that request's last token to a block that has since been freed."""
    rig, stopping = Rig(late=True, blocks=2), request(0, range(5), 9)
    stopping.stop_token_ids = frozenset(expected_answer(range(5), 1))
    rig.post(Controls(slack=0), stopping, request(1, range(9), 3))
    rig.step()
    rig.post(request(2, range(3, 30), 3, Tier.SYNC), after_polls=1)
    rig.step()
    assert 0 in rig.finished and rig.scheduler.suspended is None
    rig.drain()
    assert (rig.tokens[1], rig.tokens[2]) == (expected_answer(range(9), 3), expected_answer(range(3, 30), 3))

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.uniproc_executor import UniProcExecutor
from slackwater.engine.inputs import Abort, PoolingRequest, TokenizedText
from slackwater.engine.scheduling.encoder_scheduler import EncoderScheduler
from tests.engine.harness import Rig


class EchoEncoder:
    """A text's vector is its first token and its length."""

    def __init__(self):
        self.steps = []

    def local_executor(self):
        return UniProcExecutor(self)

    def prepare_step(self, output, states):
        def first_layer():
            self.steps.append([len(text.token_ids) for text in output.texts])

        vectors = np.array([(text.token_ids[0], len(text.token_ids)) for text in output.texts])
        return ForwardPass([first_layer, *[lambda: None] * 3], lambda: vectors)


def encoder_rig(late=False):
    return Rig(EchoEncoder(), late=late, scheduler=EncoderScheduler(100))


def request(id, lengths, tier=Tier.BATCH):
    return PoolingRequest(id, tier, [TokenizedText([id] * length, []) for length in lengths], "mean")


def test_texts_of_like_length_share_a_step_across_requests():
    rig = encoder_rig()
    rig.post(request(0, [48, 3]), request(1, [4, 90]), request(2, [50]))
    rig.step(3)
    assert rig.runner.steps == [[3, 4], [48, 50], [90]]


def test_a_queued_step_is_preempted_and_then_goes_on_where_it_was():
    rig = encoder_rig()
    rig.post(request(0, [5]))
    rig.post(request(1, [7], Tier.SYNC), after_polls=2)
    rig.step(3)
    assert (list(rig.ended), rig.runner.steps) == ([1, 0], [[5], [7]])


def test_a_suspended_step_is_dropped_when_all_of_its_requests_are_aborted():
    rig = encoder_rig()
    rig.post(request(0, [5]))
    rig.post(request(1, [7], Tier.SYNC), Abort(0), after_polls=2)
    rig.step(2)
    rig.post(request(2, [9]))
    rig.step()
    assert (list(rig.ended), rig.runner.steps) == ([1, 2], [[5], [7], [9]])


def test_a_paused_queue_waits_and_a_starved_one_gets_its_share():
    rig = encoder_rig()
    rig.post(Controls(paused=True), request(0, [5]))
    rig.step(3)
    assert not rig.runner.steps
    rig.post(Controls(min_share=0.5, max_wait_s=0), request(1, [99] * 200, Tier.SYNC))
    rig.step(150)
    assert list(rig.ended) == [0]


requests = st.tuples(st.lists(st.integers(1, 120), min_size=1, max_size=9), st.sampled_from(Tier))


@pytest.mark.parametrize("late", [False, True])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(requests | st.builds(Abort, st.integers(0, 9)), st.integers(0, 4)), max_size=15))
def test_every_request_that_is_not_aborted_gets_its_own_vectors_in_order(late, events):
    rig, expected = encoder_rig(late), {}
    for id, (event, after_polls) in enumerate(events):
        if not isinstance(event, Abort):
            expected[id], event = [[id, length] for length in event[0]], request(id, *event)
        rig.post(event, after_polls=after_polls)
        rig.step()
    rig.step(200)
    assert {id: vectors.tolist() for id, vectors in rig.ended.items()}.items() <= expected.items()
    assert expected.keys() - rig.ended.keys() <= {event.request_id for event, _ in events if isinstance(event, Abort)}
    assert all(len(step) == 1 or len(step) * max(step) <= 100 for step in rig.runner.steps)

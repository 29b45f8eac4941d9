import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.engine.encoder.loop import EncoderEngine
from slackwater.engine.messages import Abort
from slackwater.engine.scheduling.encoder_scheduler import Job, Text
from slackwater.engine.shared_state import SharedDeviceState
from tests.engine.harness import Rig


class EncoderRig(Rig):
    """A text's vector is its first token and its length."""

    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            self.engine = EncoderEngine(self.encode, 100, self, SharedDeviceState(Path(folder), Device("cpu")))
        self.steps, self.ended, self._outbox = [], {}, []

    def encode(self, texts, poolings):
        self.steps.append([len(text.token_ids) for text in texts])
        yield from [None] * 3
        return np.array([(text.token_ids[0], len(text.token_ids)) for text in texts])

    def send(self, report):
        self.ended |= {id: outputs.tolist() for id, outputs in report.ended}


def job(id, lengths, tier=Tier.BATCH):
    return Job(id, tier, [Text([id] * length, []) for length in lengths], "mean")


def test_texts_of_like_length_share_a_step_across_jobs():
    rig = EncoderRig()
    rig.post(job(0, [48, 3]), job(1, [4, 90]), job(2, [50]))
    rig.turn(3)
    assert rig.steps == [[3, 4], [48, 50], [90]]


def test_a_queued_step_gives_way_and_then_goes_on_where_it_was():
    rig = EncoderRig()
    rig.post(job(0, [5]))
    rig.post(job(1, [7], Tier.SYNC), after_polls=2)
    rig.turn(3)
    assert (list(rig.ended), rig.steps) == ([1, 0], [[5], [7]])


def test_a_paused_queue_waits_and_a_starved_one_gets_its_share():
    rig = EncoderRig()
    rig.post(Controls(paused=True), job(0, [5]))
    rig.turn(3)
    assert not rig.steps
    rig.post(Controls(min_share=0.5, max_wait_s=0), job(1, [99] * 200, Tier.SYNC))
    rig.turn(150)
    assert list(rig.ended) == [0]


jobs = st.tuples(st.lists(st.integers(1, 120), min_size=1, max_size=9), st.sampled_from(Tier))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(jobs | st.builds(Abort, st.integers(0, 9)), st.integers(0, 4)), max_size=15))
def test_every_job_that_is_not_aborted_gets_its_own_vectors_in_order(events):
    rig, expected = EncoderRig(), {}
    for id, (event, after_polls) in enumerate(events):
        if not isinstance(event, Abort):
            expected[id], event = [[id, length] for length in event[0]], job(id, *event)
        rig.post(event, after_polls=after_polls)
        rig.turn()
    rig.turn(200)
    assert rig.ended.items() <= expected.items()
    assert expected.keys() - rig.ended.keys() <= {event.sequence_id for event, _ in events if isinstance(event, Abort)}
    assert all(len(step) == 1 or len(step) * max(step) <= 100 for step in rig.steps)

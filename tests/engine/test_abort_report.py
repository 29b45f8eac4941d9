"""What the engine says of a request's prompt when it is aborted."""

from slackwater.core.requests import Tier
from slackwater.engine.inputs import Abort
from slackwater.engine.messages import Aborted
from tests.engine.harness import Rig, request
from tests.engine.scheduling import test_encoder_scheduler as encoder


def report_of(rig, request_id):
    sent, send = [], rig.send
    rig.send = lambda output: sent.append(output) if isinstance(output, Aborted) else send(output)
    rig.post(Abort(request_id, report=True))
    rig.step()
    (report,) = sent
    return report.prompt_tokens, report.cached_tokens


def test_a_prompt_that_is_partly_done_reports_its_cached_and_its_computed_tokens():
    rig = Rig()
    rig.post(request(0, range(33), 1, Tier.SYNC))
    rig.drain()
    before = rig.scheduler.computed_tokens[Tier.SYNC]
    rig.post(request(1, range(300), 1, Tier.SYNC))
    rig.step()
    computed = rig.scheduler.computed_tokens[Tier.SYNC] - before
    assert 0 < computed < 300 - 32
    assert report_of(rig, 1) == (32 + computed, 32)


def test_an_encoder_reports_the_texts_that_are_done():
    rig = encoder.encoder_rig()
    rig.post(encoder.request(0, [30, 40, 90, 95], Tier.FLEX))
    rig.step()
    assert report_of(rig, 0) == (70, 0)

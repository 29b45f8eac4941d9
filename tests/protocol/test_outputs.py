"""Answers and failures on both wires."""

import math

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.errors import Failure, Kind
from slackwater.core.results import Choice, Delta, Generation, TokenLogprob, Usage
from slackwater.protocol.common.errors import openai_error, workers_ai_error
from slackwater.protocol.internal import FrameReader, encode_frame
from slackwater.protocol.openai.completion_objects import ResponseMeta, chat_completion, text_completion

IMPOSSIBLE = (TokenLogprob("a", -math.inf, (("b", -math.inf),)),)
failures = st.builds(Failure, st.sampled_from(Kind), st.text())
deltas = st.builds(
    Delta,
    st.integers(0, 3),
    st.text(),
    st.sampled_from([(), IMPOSSIBLE]),
    st.none(),
    st.none() | st.just(Usage(3, 2, 1)),
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(deltas, max_size=4), st.lists(failures, max_size=1), st.integers(1, 100))
def test_frames_survive_any_cut(answer, ending, size):
    sent = answer + ending
    data, reader = b"".join(map(encode_frame, sent)), FrameReader()
    assert [event for at in range(0, len(data), size) for event in reader.feed(data[at : at + size])] == sent


@pytest.mark.parametrize("render", [chat_completion, text_completion])
def test_answer_reports_cached_tokens_and_only_finite_logprobs(render):
    answer = render(ResponseMeta("1", 0, "m"), Generation((Choice("a", "stop", IMPOSSIBLE),), Usage(64, 32, 1)))
    assert answer.usage.prompt_tokens_details.cached_tokens == 32
    assert b"-9999.0" in msgspec.json.encode(answer) and "inf" not in repr(answer)


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_of_failure_has_an_error_status_and_keeps_its_message(kind):
    for dialect in (workers_ai_error, openai_error):
        status, body = dialect(Failure(kind, "The cause."))
        assert status >= 400 and b"The cause." in msgspec.json.encode(body)

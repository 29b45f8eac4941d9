"""Any stored bytes, and any bytes between a gateway and a worker, give a value that can be shown or our own error."""

import json

import msgspec

from slackwater.core.errors import Failure
from slackwater.core.requests import Request
from slackwater.core.results import invalid_value
from slackwater.protocol.common.sse import json_line
from slackwater.protocol.internal import FrameReader, decode_call, encode_call, encode_frame
from slackwater.protocol.openai.batch_lines import result_line
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.workers_ai.batches import item_response
from slackwater.store import codec
from tests.fuzz.mutations import ODD_VALUES, in_pieces, mutated_bytes, mutated_value
from tests.release import samples

META = ResponseMeta("id", 0, "m")
ODD = [*ODD_VALUES, float("nan"), float("inf"), b"", b"abc"]


def damaged(rng, body, form=msgspec.msgpack):
    """Either its bytes, or its values while it stays well formed."""
    if rng.random() < 0.4:
        return mutated_bytes(rng, body)
    return form.encode(mutated_value(rng, form.decode(body), ODD))


def damaged_row(rng, row):
    body = damaged(rng, row[1:], msgspec.json if row[0] in (1, 4) else msgspec.msgpack)
    return (rng.randbytes(1) if rng.random() < 0.03 else row[:1]) + body


def test_stored_requests(fuzz):
    rows = [codec.encode_request(request) for request in samples.REQUESTS.values()]

    def check(rng):
        try:
            request = codec.decode_request(damaged_row(rng, rng.choice(rows)))
        except codec.UnknownFormat as error:
            assert str(error).isprintable()
            return "unknown"
        assert codec.decode_request(codec.encode_request(request)) == request
        return isinstance(request, Request)

    assert fuzz(check, 800) == {"unknown", True, False}


def test_stored_results(fuzz):
    rows = [codec.encode_outcome(outcome)[1] for outcome in samples.OUTCOMES.values()]

    def check(rng):
        outcome = codec.decode_outcome(damaged_row(rng, rng.choice(rows)))
        json.loads(json_line(item_response(META, 0, None, outcome)))
        for endpoint in ("/v1/chat/completions", "/v1/completions", "/v1/responses"):
            json.loads(result_line(endpoint, META, 0, "a", outcome))
        kept, body = codec.encode_outcome(outcome)
        assert codec.decode_outcome(body) == kept
        return isinstance(outcome, Failure)

    assert fuzz(check, 800) == {True, False}


def test_calls(fuzz):
    def check(rng):
        call = rng.choice(list(samples.CALLS.values()))
        try:
            return isinstance(decode_call(damaged(rng, encode_call(call)), call.path).request, Request)
        except msgspec.DecodeError:
            return False

    assert fuzz(check, 500) == {True, False}


def test_frames(fuzz):
    frames = [encode_frame(event)[4:] for event in samples.FRAMES.values()]

    def check(rng):
        body, reader = damaged(rng, rng.choice(frames)), FrameReader()
        events = [event for data in in_pieces(rng, len(body).to_bytes(4) + body) for event in reader.feed(data)]
        assert len(events) == bool(body)
        assert all(isinstance(event, Failure) or invalid_value(event) is None for event in events)
        return any(isinstance(event, Failure) for event in events)

    assert fuzz(check, 500) == {True, False}

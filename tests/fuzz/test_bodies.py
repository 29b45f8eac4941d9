"""Any request body, batch line or image gives a request that can be stored and sent, or our own error."""

import json
from functools import partial

import PIL.ExifTags
import PIL.Image
import pytest
from pydantic import ValidationError

from slackwater.core.errors import RequestError
from slackwater.core.models import Capabilities, Controls
from slackwater.core.requests import Tier
from slackwater.core.settings import Settings
from slackwater.protocol import admin
from slackwater.protocol.common.body import validate
from slackwater.protocol.common.errors import openai_error, workers_ai_error
from slackwater.protocol.common.images import size_of
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.common.options import CallOptions
from slackwater.protocol.common.sse import json_line
from slackwater.protocol.internal import Call, decode_call, encode_call
from slackwater.protocol.openai import webhook_endpoints
from slackwater.protocol.openai.batch_lines import InvalidFile, read_lines, request_of
from slackwater.protocol.openai.batch_objects import NewBatch
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.openai.completions import parse_chat, parse_completion
from slackwater.protocol.openai.embeddings import parse_embedding, parse_rerank
from slackwater.protocol.openai.response_objects import response_object
from slackwater.protocol.openai.responses import parse_response
from slackwater.protocol.workers_ai import subscriptions
from slackwater.protocol.workers_ai.run import ParsedSubmit, ParsedSync, parse_run
from slackwater.store import codec
from tests.fuzz.mutations import in_pieces, mutated_bytes, mutated_value, sometimes_mutated
from tests.support.images import image_file, image_part

SETTINGS = Settings()
EXIF = PIL.Image.Exif()
EXIF.update({PIL.ExifTags.Base.Orientation: 6, PIL.ExifTags.Base.Make: "camera", PIL.ExifTags.Base.XResolution: 72.0})
IMAGES = [image_file(size=(6, 4), format=name, exif=EXIF) for name in ("PNG", "JPEG", "WEBP", "GIF")]
IMAGE = image_part(image_file(size=(2, 2)))
IMAGE_URL = IMAGE["image_url"]["url"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
SAMPLING = {"max_tokens": 5, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "n": 2, "stop": ["x"]}
SAMPLING |= {"logit_bias": {"7": 1}, "stream_options": {"include_usage": True}, "service_tier": "flex"}
SAMPLING |= {"options": {"rejectIfBusy": True, "headers": {"x-session-affinity": "s"}}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}, IMAGE]},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "content": "b", "tool_call_id": "c"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": False},
    "reasoning_effort": "low",
    "logprobs": True,
    "top_logprobs": 2,
}
RESPONSE = {
    "instructions": "i",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": IMAGE_URL}],
        },
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
        {"type": "message", "role": "assistant", "content": "b"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "o"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": "required",
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "none"},
    "metadata": {"k": "v"},
    "background": True,
    "background_options": {"completion_window": "2h"},
}
OPENAI = {
    "/v1/chat/completions": {"model": "m", **CHAT, **SAMPLING},
    "/v1/completions": {"model": "m", "prompt": [[1, 2]], "logprobs": 1, **SAMPLING},
    "/v1/responses": {"model": "m", **RESPONSE},
    "/v1/embeddings": {"model": "m", "input": ["a", "b"], "encoding_format": "base64", "dimensions": 2},
}
RUN_INPUTS = [
    {**CHAT, **SAMPLING, "image": list(IMAGES[3][:60]), "external_reference": "r"},
    {"prompt": "a", "image": IMAGE_URL},
    {"prompt": "a", "raw": True, "response_format": {"type": "json_object"}},
    {"text": ["a", "b"], "pooling": "cls", "truncate_inputs": True},
    {"query": "q", "contexts": [{"text": "a"}], "top_k": 1},
]
SUBMIT = {"queueRequest": True, "requests": RUN_INPUTS[1:], "webhook_url": "http://127.0.0.1/", "webhook_secret": "s"}
ENDPOINT = {"name": "n", "url": "http://127.0.0.1/", "event_types": ["batch.completed"]}
EXPIRY = {"anchor": "created_at", "seconds": 3600}
SETTINGS_BODIES = {
    NewBatch: {"input_file_id": "f", "endpoint": "/v1/responses", "completion_window": "2h", "metadata": {"k": "v"}}
    | {"output_expires_after": EXPIRY},
    webhook_endpoints.NewEndpoint: ENDPOINT,
    webhook_endpoints.EndpointPatch: ENDPOINT,
    webhook_endpoints.SecretRotation: {"keep_old_secret_active_for_24_hours": True},
    webhook_endpoints.EndpointTest: {"event_type": "batch.completed"},
    subscriptions.SubscriptionFields: {
        "source": {"type": "workersAi.model", "model_name": "m"},
        "destination": {"type": "queues.queue", "queue_id": "q", "token": "t"},
        "events": ["batch.queued"],
    },
    subscriptions.Pull: {"batch_size": 5, "visibility_timeout_ms": 10},
    subscriptions.Ack: {"acks": [{"lease_id": "1.1"}], "retries": [{"lease_id": "1.2", "delay_seconds": 1}]},
    admin.NewKey: {"account": "a", "name": "n", "expires_at": 1, "models": ["m"], "token_budget": 1, "tier": "flex"},
    admin.NewPrices: {"input": 1, "cached_input": 0.5, "output": 2, "queued_discount": 0.5},
    admin.NewAccountEndpoint: {"account": "a", **ENDPOINT},
    admin.Rotation: {"keep_old": False},
}


def run_requests(chunks, within=None):
    match parse_run(chunks, {}, SETTINGS, within=within):
        case ParsedSync(request):
            return [request]
        case ParsedSubmit(items):
            return [request for request, _ in items]
    return []


def response_requests(value):
    parsed = parse_response(value)
    json_line(response_object(ResponseMeta("id", 0, parsed.model), parsed.echo, "queued"))
    return [parsed.request]


def reading(parse):
    return lambda chunks: parse(read_object(chunks, SETTINGS))


def reading_no_request(parse):
    return reading(lambda value: [] if parse(value) else pytest.fail("A parser returned nothing."))


MODEL_ROUTES = [
    *((body, run_requests) for body in [*RUN_INPUTS, SUBMIT, {"request_id": "r"}]),
    ({"inputs": SUBMIT, "options": {"queueRequest": True}}, partial(run_requests, within="inputs")),
    (OPENAI["/v1/chat/completions"], reading(lambda value: parse_chat(value).requests)),
    (OPENAI["/v1/completions"], reading(lambda value: parse_completion(value).requests)),
    (OPENAI["/v1/responses"], reading(response_requests)),
    (OPENAI["/v1/embeddings"], reading(lambda value: parse_embedding(value)[1:])),
    ({"model": "m", "query": "q", "documents": ["a"], "top_n": 1}, reading(lambda value: parse_rerank(value)[1:])),
]
OTHER_ROUTES = [
    *((body, reading_no_request(partial(validate, model))) for model, body in SETTINGS_BODIES.items()),
    (
        {"slack": 0.1, "gate_open": 0.1, "max_queued": 1, "token_target_ms": 25},
        reading_no_request(partial(admin.patched_controls, Controls(), capabilities=Capabilities())),
    ),
]


def accepted(parse):
    """Whether `parse` gives requests. Fails unless each survives the store and the wire, or the error is a 4xx."""
    try:
        requests = parse()
    except RequestError as error:
        assert 400 <= workers_ai_error(error.failure)[0] < 500 and 400 <= openai_error(error.failure)[0] < 500
        assert error.failure.message.isprintable() and len(error.failure.message) < 600
        return False
    for request in requests:
        call = Call(request, Tier.SYNC, "a")
        assert decode_call(encode_call(call), call.path) == call
        assert codec.decode_request(codec.encode_request(request)) == request
    return True


@pytest.mark.parametrize("routes", [MODEL_ROUTES, OTHER_ROUTES], ids=["models", "others"])
def test_request_bodies(fuzz, routes):
    def check(rng):
        body, parse = routes[number := rng.randrange(len(routes))]
        data = sometimes_mutated(rng, json.dumps(mutated_value(rng, body)).encode())
        verdict = accepted(lambda: parse(in_pieces(rng, data)))
        assert verdict == accepted(lambda: parse([data])), "how the body is chunked changes nothing"
        return number, verdict

    assert len(fuzz(check, 300)) == 2 * len(routes), "each route both accepts and refuses"


def test_batch_files(fuzz):
    def check(rng):
        endpoint = rng.choice(list(OPENAI))
        lines = [{"custom_id": name, "method": "POST", "url": endpoint, "body": OPENAI[endpoint]} for name in "ab"]
        text = rng.choice(["\n", "\r\n", "\n\n"]).join(map(json.dumps, mutated_value(rng, lines)))
        data = sometimes_mutated(rng, text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"])))
        try:
            read = list(read_lines(iter(in_pieces(rng, data)), endpoint, SETTINGS, lambda: None, {}))
        except InvalidFile as invalid:
            assert invalid.errors and json_line(invalid.errors)
            return "invalid"
        assert len({line.custom_id for line in read}) == len(read) > 0
        return accepted(lambda: [request_of(endpoint, line.body) for line in read])

    assert fuzz(check, 150) == {"invalid", True, False}


@pytest.mark.filterwarnings("ignore")
def test_image_headers(fuzz):
    def check(rng):
        data = mutated_bytes(rng, rng.choice(IMAGES))
        return accepted(lambda: [] if min(size_of(data, ("image",))) > 0 else pytest.fail("An image has no pixels."))

    assert fuzz(check, 1000) == {True, False}


def test_an_image_header_that_is_slow_to_read_is_refused():
    """Pillow copies all the EXIF data so far for each segment, so its time is quadratic in their number."""
    segments = b"\xff\xe1\x00\x28Exif\0\0".ljust(42, b"a") * 400_000
    with pytest.raises(RequestError, match="too many blocks"):
        size_of(IMAGES[1][:20] + segments + IMAGES[1][20:], ("image",))


@pytest.mark.parametrize(("model", "field"), [(CallOptions, "headers"), (NewBatch, "metadata")])
def test_checking_an_object_stops_at_its_first_bad_entry(model, field):
    with pytest.raises(ValidationError) as refusal:
        model.model_validate(SETTINGS_BODIES[NewBatch] | {field: dict.fromkeys("abc", 1)})
    assert refusal.value.error_count() == 1

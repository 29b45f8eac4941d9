"""Request bodies of both dialects, as `core` requests or as errors."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.errors import RequestError
from slackwater.core.requests import GenerateRequest, Sampling, Tier
from slackwater.core.settings import Settings
from slackwater.protocol.common.errors import openai_error, workers_ai_error
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.internal import Call, decode_call, encode_call
from slackwater.protocol.openai.completions import parse_chat, parse_completion
from slackwater.protocol.workers_ai.run import ParsedPoll, ParsedSubmit, ParsedSync, RunInput, SubmitBody, parse_run

HELLO = [{"role": "user", "content": "hi"}]


def run(body, **query):
    return parse_run([json.dumps(body).encode()], query, Settings())


def requests_of(route, fields):
    def read(body):
        return read_object([json.dumps(body).encode()], Settings())

    if route == "chat":
        return parse_chat(read({"model": "m", "messages": HELLO, **fields})).requests
    if route == "text":
        return parse_completion(read({"model": "m", "prompt": "hi", **fields})).requests
    body = {"messages": HELLO, **fields}
    match run({"queueRequest": True, "requests": [body]} if route == "item" else body):
        case ParsedSync(request):
            return [request]
        case ParsedSubmit(items):
            return [request for request, _ in items]
        case ParsedPoll():
            return []


def parsed_only(requests):
    """As the native engine gets them."""
    return [replace(request, forwarded=None) for request in requests]


names = st.sampled_from([*RunInput.model_fields, *SubmitBody.model_fields, "request_id", "model", "tools", "\ud800"])
words = st.sampled_from(["role", "content", "type", "text", "user", "7", "\ud800", "\x00", ""])
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 30) | st.integers() | st.floats() | words | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words | names, inner, max_size=3),
    max_leaves=6,
)
messages = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": anything}, optional={"name": anything}))
bodies = st.dictionaries(names, anything, max_size=2) | st.fixed_dictionaries({"messages": messages})


@settings(derandomize=True, deadline=None, max_examples=400)
@given(bodies)
def test_any_json_gives_a_request_that_reaches_the_worker_whole_or_a_4xx(fields):
    for route in ("run", "item", "chat", "text"):
        try:
            requests = requests_of(route, fields)
        except RequestError as error:
            assert 400 <= workers_ai_error(error.failure)[0] < 500 and 400 <= openai_error(error.failure)[0] < 500
            assert error.failure.message.isprintable() and error.failure.message.endswith(".")
        else:
            for request in requests:
                assert decode_call(encode_call(Call(request, Tier.SYNC, "a"))).request == request


@pytest.mark.parametrize("route", ["run", "item", "chat"])
def test_every_sampling_field_is_carried(route):
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": -3, "n": 2, "ignore_eos": True}
    same |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.1}
    renamed = {"stop": "x", "logit_bias": {"7": -100}, "logprobs": True, "top_logprobs": 3, "max_completion_tokens": 9}
    sampling = Sampling(**same, stop=("x",), logit_bias={7: -100.0}, logprobs=3, max_tokens=9)
    assert parsed_only(requests_of(route, same | renamed)) == [GenerateRequest(messages=HELLO, sampling=sampling)]


def test_nulls_unknown_fields_and_values_that_ask_for_nothing_change_nothing():
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "top_k": -1, "user": "u", "x": [1]}
    (request,) = requests_of("chat", {**idle, "stop": None, "seed": None, "lora": None, "echo": False})
    assert parsed_only([request]) == [GenerateRequest(messages=HELLO)] and request.forwarded.unsupported is None


def test_prompt_goes_through_the_template_unless_it_is_raw():
    sampling = Sampling(temperature=0.6)
    chat, raw = parsed_only(run({"prompt": "hi", "raw": raw}).request for raw in (None, True))
    assert chat == GenerateRequest(messages=HELLO, sampling=sampling)
    assert raw == GenerateRequest(text="hi", sampling=sampling)


@pytest.mark.parametrize("fields", [{"temperature": 1e-300}, {"top_p": 0}])
def test_settings_that_leave_one_token_are_greedy(fields):
    assert requests_of("chat", fields)[0].sampling == Sampling(temperature=0)


@pytest.mark.parametrize("route", ["run", "item", "chat"])
@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"tools": [{"name": "f"}, {"name": "f"}]}, "tools[1]", "different"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "no schema"),
        ({"image": [1]}, "image", "; send a"),
        ({"temperature": -3}, "temperature", "but it is -3"),
        ({"max_tokens": "8"}, "max_tokens", 'the string "8"'),
        ({"max_tokens": True}, "max_tokens", "but it is true"),
        ({"n": 17}, "n", "1 to 16"),
        ({"seed": 1.5}, "seed", "whole number"),
        ({"stop": ["a", ""]}, "stop", "entry 1"),
        ({"stop": ["a"] * 17}, "stop", "at most 16"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ({"top_logprobs": 2}, "top_logprobs", "needs `logprobs`"),
        ({"logit_bias": {"7": 1, "07": 2}}, "logit_bias", "`07`"),
        ({"logit_bias": {"7": 101}}, "logit_bias.7", "-100 to 100"),
        ({"messages": []}, "messages", "an empty list"),
        ({"messages": [*HELLO, 5]}, "messages", "entry 1 is 5"),
        ({"messages": [{"content": "a"}]}, "messages[0].role", "is missing"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]},
            "messages[0].content[0].text",
            "5",
        ),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "true or false"),
    ],
)
def test_mistake_is_refused_with_its_field_and_fix(route, fields, param, says):
    with pytest.raises(RequestError) as caught:
        requests_of(route, fields)
    failure = caught.value.failure
    assert failure.param == ("requests[0]." if route == "item" else "") + param
    assert f"`{param}`" in failure.message and says in failure.message


@pytest.mark.parametrize("prompt", ["", [], [[]], ["a", ""], [-1], [1, "a"], [2**31], 5, ["a"] * 129])
def test_bad_completion_prompt_is_refused(prompt):
    with pytest.raises(RequestError, match=r"^`prompt`"):
        requests_of("text", {"prompt": prompt})


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({"requests": [{"prompt": "a"}]}, "queueRequest=true"),
        ({"prompt": "a", "webhook_url": "u"}, "queueRequest=true"),
        ({"queueRequest": True, "requests": []}, "`requests` is empty"),
        ({"queueRequest": True, "requests": {}}, "`requests` must be a list"),
        ({"queueRequest": True, "requests": ["a"]}, "Item 0 of `requests` must be a JSON object"),
        ({"queueRequest": True, "requests": [{"prompt": "a"}], "max_tokens": 5}, "move it into each item"),
        ({"prompt": "a", "messages": HELLO}, "both"),
        ({}, "neither"),
        ({"request_id": 5}, "`request_id` must be a string"),
    ],
)
def test_run_body_that_is_neither_request_submit_nor_poll_is_refused(body, says):
    with pytest.raises(RequestError, match=says):
        run(body)

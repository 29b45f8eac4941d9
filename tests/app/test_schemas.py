"""Schemas and tool choices on each route: what is sent on, and that an invalid answer is a billed failure."""

import json

import pytest

from slackwater.app.routes.responses import _identity
from slackwater.core.records import request_record
from slackwater.core.requests import GenerateRequest, Tool, Tools
from tests.support.services import wait_for
from tests.workers.backends.attached.doubles import Vllm, attached_worker

SET = {"type": "object", "properties": {"x": {"type": "array", "description": "Tags.", "uniqueItems": True}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tags", "schema": SET}}
TAG, NOW = {"name": "tag", "parameters": SET, "strict": True}, {"name": "now"}


def nested(*functions):
    return [{"type": "function", "function": function} for function in functions]


def calling(name, arguments="{}"):
    return f'<tool_call> {{"name": "{name}", "arguments": {arguments}}} </tool_call>'


def chat(site, content, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": content}], **fields}
    return site.http.post("/v1/chat/completions", json=body)


def queued(site, *requests):
    batch = site.run({"requests": requests}, "?queueRequest=true").json()["result"]["request_id"]
    return site.finished(batch)["responses"]


@pytest.mark.parametrize(
    ("fields", "written"),
    [({"response_format": FORMAT}, str), ({"tools": nested(TAG)}, lambda arguments: calling("tag", arguments))],
    ids=["response_format", "strict tool"],
)
def test_an_invalid_answer_is_an_error_live_streamed_and_queued_and_is_billed(start, fields, written):
    site = start()
    site.worker()
    valid, invalid = written('{"x": [1, 2]}'), written('{"x": [1, 1]}')
    usage = chat(site, valid, **fields).json()["usage"]

    refused = chat(site, invalid, **fields)
    assert refused.status_code == 400 and "at `x`, `uniqueItems` fails" in refused.json()["error"]["message"]
    assert site.run({"prompt": invalid, **fields}).json()["success"] is False
    *chunks, last = (
        json.loads(line[6:]) for line in chat(site, invalid, **fields, stream=True).iter_lines() if "{" in line
    )
    assert "uniqueItems" in last["error"]["message"] and not any(each["choices"][0]["finish_reason"] for each in chunks)
    results = queued(site, {"prompt": valid, **fields}, {"prompt": invalid, **fields})
    assert [each["success"] for each in results] == [True, False] and "uniqueItems" in str(results[1])

    def billed():
        return {row["tier"]: row["completion_tokens"] for row in site.get("usage", by="tier")}

    wait_for(lambda: billed() == {"sync": 4 * usage["completion_tokens"], "batch": 2 * usage["completion_tokens"]})


def test_a_response_with_an_invalid_answer_has_failed(shared):
    ask = {
        "model": "m",
        "input": '{"x": [1, 1]}',
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SET}},
    }
    events = list(shared.openai().responses.create(**ask, stream=True))
    assert events[-1].type == "response.failed" and not any(event.type.endswith(".done") for event in events)
    begun = shared.openai().responses.create(**ask, background=True)
    failed = wait_for(lambda: shared.openai().responses.retrieve(begun.id).error)
    assert "uniqueItems" in failed.message


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_read_in_both_spellings_and_no_other_is_called(shared, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": nested(NOW)}}
    assert chat(shared, calling("now"), tools=nested(TAG, NOW), tool_choice=choice).is_success
    tools = shared.backend.seen[-1][0].tools
    assert (len(tools.offered), tools.only, tools.required) == (2, ("now",), mode == "required")
    assert "does not allow" in chat(shared, calling("tag"), tools=nested(TAG, NOW), tool_choice=choice).text
    assert "names `now`" in chat(shared, "Hi", tools=nested(TAG), tool_choice=choice).text

    flat = [{"type": "function", **each} for each in (TAG, NOW)]
    choice = {"type": "allowed_tools", "mode": mode, "tools": flat[1:]}
    response = shared.openai().responses.create(model="m", input=calling("now"), tools=flat, tool_choice=choice)
    assert shared.backend.seen[-1][0].tools == tools and response.tool_choice.mode == mode


def test_a_strict_tools_schema_is_checked_at_submit_even_if_no_call_is_forced(shared):
    odd = TAG | {"parameters": {"properties": {"x": {"pattern": "^(?!a)"}}}}
    message = chat(shared, "Hi", tools=nested(NOW, odd)).json()["error"]["message"]
    assert all(words in message for words in ("`tools[1]`", "`properties.x.pattern`", "a negative lookahead"))


def test_token_ids_are_not_echoed_before_an_answer_with_a_schema(shared):
    body = {"model": "m", "prompt": [1, 2], "echo": True, "response_format": FORMAT}
    assert shared.http.post("/v1/completions", json=body).json()["error"]["param"] == "echo"


def test_strict_does_not_change_what_a_repeated_submit_is_known_by():
    def request(strict):
        return GenerateRequest(messages=[], tools=Tools((Tool("f", "", {}, strict),)))

    assert _identity("m", request(strict=True), {}) == ["m", request_record(request(strict=False)), {}]


def test_an_attached_server_is_sent_what_its_grammars_take_and_its_answer_is_validated(start):
    def answers(delta, reason):
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        double.script = [{"choices": [{"delta": delta}]}, {"choices": [{"finish_reason": reason}], "usage": usage}]

    with attached_worker(site := start(), Vllm()) as double:
        answers({"content": '{"x": [1, 1]}'}, "stop")
        assert "uniqueItems" in chat(site, "Hi", response_format=FORMAT).json()["error"]["message"]
        assert not queued(site, {"prompt": "Hi", "response_format": FORMAT})[0]["success"]
        rewritten = SET | {
            "properties": {"x": {"type": "array", "description": "Tags."}},
            "additionalProperties": False,
        }
        assert double.bodies[-1]["response_format"]["json_schema"] == {"name": "tags", "schema": rewritten}
        plain = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"properties": {"x": {"default": 1}}}}}
        assert chat(site, "Hi", response_format=plain).is_success and double.bodies[-1]["response_format"] == plain

        call = {"index": 0, "id": "a", "function": {"name": "now", "arguments": '{"x": 1}'}}
        answers({"tool_calls": [call]}, "tool_calls")
        assert chat(site, "Hi", tools=nested(TAG, NOW)).is_success
        assert double.bodies[-1]["tools"] == nested(TAG | {"parameters": rewritten}, NOW)
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": nested(NOW)}}
        assert "call of `now`" in chat(site, "Hi", tools=nested(TAG, NOW), tool_choice=choice).text
        none = {"type": "object", "properties": {}, "additionalProperties": False}
        assert double.bodies[-1]["tools"] == nested(NOW | {"parameters": none})
        assert double.bodies[-1]["tool_choice"] == "required"

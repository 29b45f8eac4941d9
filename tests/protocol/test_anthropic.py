"""Anthropic's requests as `core` types, and answers as its blocks and events."""

import base64
import json

import msgspec
import pytest

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.results import Delta, Generation, ToolCall, Usage
from slackwater.protocol.anthropic.errors import anthropic_error
from slackwater.protocol.anthropic.objects import message_object
from slackwater.protocol.anthropic.requests import parse_message
from slackwater.protocol.anthropic.streams import MessageEventWriter
from tests.support.anthropic_clients import WEATHER, ask
from tests.support.images import image_file

USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": "é"}}]}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}


def text(words):
    return {"type": "text", "text": words}


def image(data=None):
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(data or image_file()).decode()}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def request_of(*messages, **fields):
    return parse_message(ask(**fields) | ({"messages": list(messages)} if messages else {})).request


def test_turns_of_one_role_are_joined_and_results_come_before_text():
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("No such city.")], "is_error": True}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Tides."}}
    found = {"type": "search_result", "title": "Sea", "source": "a.example", "content": [text("Salt.")]}
    hidden = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    request = request_of(
        {"role": "system", "content": "Two."},
        user(document),
        hidden,
        user(found),
        USE,
        user(text("Before"), image(), result, text("after")),
        system=[text("One.")],
    )
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    assert request.messages[:4] == [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Notes\n\nTides.\n\nSea (a.example)\n\nSalt."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Error: No such city.", "tool_call_id": "t", "name": "f"},
    ]
    assert request.parts(4) == ["Before", request.images[0], "\n\nafter"]


def test_a_last_message_of_the_assistant_is_continued_unless_it_is_empty():
    assert request_of(user(text("Hi")), {"role": "assistant", "content": "Well,"}).continue_final_message
    empty = request_of(user(text("Hi")), {"role": "assistant", "content": ""})
    assert (len(empty.messages), empty.continue_final_message) == (1, False)


def test_only_what_the_client_set_is_forwarded_and_under_openais_names():
    assert request_of(metadata={"user_id": "u"}, temperature=None).forwarded.fields == {}
    request = request_of(
        top_k=5,
        ignore_eos=True,
        stop_sequences=["x"],
        tools=[WEATHER | {"strict": True}],
        tool_choice={"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True},
        output_format=FORMAT,
    )
    function = {"name": "get_weather", "description": WEATHER["description"], "parameters": WEATHER["input_schema"]}
    assert request.forwarded.fields == {
        "top_k": 5,
        "ignore_eos": True,
        "stop": ["x"],
        "tools": [{"type": "function", "function": function | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    }
    assert (request.sampling.top_k, request.sampling.stop, request.tools.offered[0].strict) == (5, ("x",), True)


@pytest.mark.parametrize(("choice", "sent", "required"), [("auto", "auto", False), ("any", "required", True)])
def test_tool_choices(choice, sent, required):
    request = request_of(tools=[WEATHER], tool_choice={"type": choice})
    assert (request.forwarded.fields["tool_choice"], request.tools.required) == (sent, required)
    assert request_of(tools=[WEATHER], tool_choice={"type": "none"}).tools is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (ask([{"type": "container_upload"}]), "`messages[0].content[0]` has the type `container_upload`"),
        (ask([{"text": "a"}]), "`messages[0].content[0].type` must be"),
        (ask([{"type": "text", "text": 1}]), "`messages[0].content[0].text` must be a string"),
        (ask([image(b"no image")]), "`messages[0].content[0].source` is not an image"),
        (ask([image()] * 17), "`messages[0].content[16]` is one image too many"),
        (ask([{"type": "image", "source": {"type": "file"}}]), "`messages[0].content[0].source` must have the type"),
        (ask([{"type": "document", "source": {"type": "base64", "data": "JVBE"}}]), "send a PDF's text"),
        (ask([{"type": "tool_result", "tool_use_id": "x"}]), "`messages[0].content[0].tool_use_id` is not the `id`"),
        ({"system": [image()]}, "`system[0]` has the type `image`"),
        ({"system": "Hi", "messages": [user(text("a")), USE]}, "`messages[1]` cannot be continued"),
        ({"messages": [{"role": "system", "content": ""}]}, "`messages` has no content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0]` has the type `web_search"),
        ({"tools": [WEATHER, WEATHER]}, "`tools[1]` needs a `name` of its own"),
        ({"tools": [{"name": "f"}]}, "`tools[0].input_schema` is missing"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "g"}}, "`tool_choice` names `g`"),
        ({"tool_choice": {"type": "any"}}, "`tool_choice` needs `tools`"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "`output_config.format` must be"),
        ({"mcp_servers": [{}]}, "`mcp_servers` is not supported"),
        ({"stop": ["a"]}, "send `stop_sequences`"),
        ({"guided_json": {}}, "`guided_json` is not supported"),
        ({"max_tokens": 0, "stream": True}, "`max_tokens` is 0"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_wrote_it(fields, words):
    with pytest.raises(RequestError) as raised:
        parse_message(ask() | fields)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "finish_reason", "inputs", "stop_reason"),
    [
        ('{\n"a": 123456789012345678901234567890}', "tool_calls", [{"a": 123456789012345678901234567890}], "tool_use"),
        ("", "tool_calls", [{}], "tool_use"),
        ('{"a": "cut', "length", [], "max_tokens"),
        ("[1]", "tool_calls", [], "schema_enforcement_failed"),
    ],
)
def test_only_a_call_whose_input_is_an_object_can_be_run(arguments, finish_reason, inputs, stop_reason):
    deltas = [
        Delta(text="\n"),
        Delta(calls=(ToolCall(0, "t", "f", arguments[:3]),)),
        Delta(calls=(ToolCall(0, arguments=arguments[3:]),), text="\n"),
        Delta(finish_reason=finish_reason, usage=Usage(10, 8, 3)),
    ]
    encoded = msgspec.json.encode(message_object("id", "m", Generation.from_deltas(deltas)))
    message = json.loads(encoded)
    assert b"\n" not in encoded and [block["input"] for block in message["content"]] == inputs
    usage = message["usage"]
    assert (message["stop_reason"], usage["input_tokens"], usage["cache_read_input_tokens"]) == (stop_reason, 2, 8)
    stream = b"".join(map(MessageEventWriter("id", "m").write, deltas))
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]
    assert [event["content_block"]["type"] for event in events if "content_block" in event] == ["tool_use"]
    assert (events[-2]["delta"]["stop_reason"], events[-2]["usage"]) == (stop_reason, usage)


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_of_failure_is_an_error(kind):
    status, body = anthropic_error(Failure(kind, "Why."))
    assert status >= 400 and body.error.message.endswith("Why.")
    assert (status >= 500) == (body.error.type in ("api_error", "overloaded_error"))

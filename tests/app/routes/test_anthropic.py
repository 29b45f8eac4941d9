"""Anthropic's Messages API, through the `anthropic` package."""

import base64
import json
from contextlib import ExitStack

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from slackwater.core.models import Capabilities, ModelInfo
from slackwater.core.settings import Settings
from tests.support.anthropic_clients import WEATHER, ask, blocks_of, client_of, plain, queued, streamed
from tests.support.images import image_file
from tests.support.sites import Site

PNG = base64.b64encode(image_file()).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
BAD_FORMAT = {"type": "json_schema", "schema": {"type": "nothing"}}
each_way = pytest.mark.parametrize("send", [plain, streamed, queued])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        site = Site(Settings(data_dir=tmp_path_factory.mktemp("site")), stack)
        site.backend = site.worker()
        site.thinker = site.worker(name="thinker", model="thinker", reasoning=True, vision=True)
        site.store.catalogue.register(ModelInfo("embedder", 512, Capabilities("embed")))
        site.store.catalogue.register(ModelInfo("down", 512))
        yield site


@pytest.fixture(scope="module")
def client(site):
    with client_of(site.url, site.secret) as client:
        yield client


@each_way
@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
        ({"stop_sequences": ["zebra", " three"]}, "one two", "stop_sequence", " three"),
        ({"stop_sequences": ["one"]}, "", "stop_sequence", "one"),
    ],
)
def test_a_message_has_its_text_and_why_it_ended(client, send, fields, text, reason, sequence):
    message = send(client, **ask("one two three", **fields))
    assert blocks_of(message) == [{"type": "text", "text": text}]
    assert (message.stop_reason, message.stop_sequence, message.model) == (reason, sequence, "m")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (3, len(text.split()))
    assert message.usage.service_tier == ("batch" if send is queued else "standard")


@each_way
def test_thinking_text_and_calls_are_blocks_and_go_back_as_history(site, client, send):
    script = f"<think>Two cities.</think>I will look.\n{CALL % 'Paris'}\n{CALL % 'Rome'}"
    request = ask(script, model="thinker", tools=[WEATHER], thinking={"type": "adaptive"})
    first = send(client, **request)
    assert first.stop_reason == "tool_use"
    thought, said, *calls = first.content
    assert (thought.thinking, said.text.strip()) == ("Two cities.", "I will look.") and thought.signature
    assert [(call.name, call.input) for call in calls] == [
        ("get_weather", {"city": each}) for each in ("Paris", "Rome")
    ]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."} for call in calls]
    request["messages"] += [first.to_param(), {"role": "user", "content": results}]
    assert send(client, **request).stop_reason == "end_turn"
    _, answer, *tool_messages = site.thinker.seen[-1][0].messages
    assert answer["reasoning_content"] == "Two cities."
    assert [each["id"] for each in answer["tool_calls"]] == [each["tool_call_id"] for each in tool_messages]


def test_every_body_and_event_is_valid_by_the_packages_own_types(site):
    request = ask(f"<think>Hm.</think>So. {CALL % 'Rome'}", model="thinker", tools=[WEATHER])
    Message.model_validate(site.http.post("/v1/messages", json=request).json())
    frames = site.http.post("/v1/messages", json=request | {"stream": True}).text.removesuffix("\n\n").split("\n\n")
    names = []
    for frame in frames:
        name, data = frame.split("\n")
        event = pydantic.TypeAdapter(RawMessageStreamEvent).validate_json(data.removeprefix("data: "))
        assert name == f"event: {event.type}"
        names += [event.type.removeprefix("content_block_")] * (event.type != "content_block_delta")
    assert names == ["message_start", *["start", "stop"] * 3, "message_delta", "message_stop"]


def test_what_claude_code_sends_runs_and_keeps_its_prefix(site, client):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def prompt_of(nonce, *later):
        message = client.beta.messages.create(
            model="thinker",
            max_tokens=32_000,
            timeout=60,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.177; cch={nonce};"},
                {"type": "text", "text": "You are an agent."} | cached,
            ],
            messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"} | cached]}, *later],
            tools=[WEATHER | cached | {"defer_loading": True}],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_query={"beta": "true"},
        )
        assert message.stop_reason == "end_turn"
        return site.thinker.seen[-1][0]

    first = prompt_of("aaaaa")
    assert first.messages == [{"role": "system", "content": "You are an agent."}, {"role": "user", "content": "Hi"}]
    assert first.template_kwargs == {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
    assert first.sampling.max_tokens is None
    second = prompt_of(
        "bbbbb",
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "get_weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [IMAGE]}]},
        {"role": "system", "content": "900 tokens left"},
    )
    assert second.messages[:2] == first.messages
    assert [each["role"] for each in second.messages[2:]] == ["assistant", "tool", "user"]
    assert second.parts(4) == [second.images[0], "900 tokens left"]


def test_a_thinking_model_thinks_only_when_asked(site, client):
    client.messages.create(**ask(model="thinker"))
    client.messages.create(**ask())
    assert site.thinker.seen[-1][0].template_kwargs["enable_thinking"] is False
    assert site.backend.seen[-1][0].template_kwargs is None


def test_parse_holds_the_answer_to_a_pydantic_model(site, client):
    class City(pydantic.BaseModel):
        name: str

    assert client.messages.parse(**ask('{"name": "Rome"}'), output_format=City).parsed_output == City(name="Rome")
    assert site.backend.seen[-1][0].schema["required"] == ["name"]


def test_no_tokens_gives_no_content(client):
    message = client.messages.create(**ask(max_tokens=0))
    assert (message.content, message.stop_reason, message.usage.input_tokens) == ([], "max_tokens", 3)


def test_tokens_are_counted_by_the_models_worker_and_nothing_runs(site, client, monkeypatch):
    async def count_tokens(request, account):
        return len(request.messages[0]["content"]) + 10 * len(request.tools.offered) + 100 * len(request.images)

    monkeypatch.setattr(site.thinker, "count_tokens", count_tokens, raising=False)
    runs, chat = len(site.thinker.seen), ask([IMAGE, {"type": "text", "text": "abc"}])["messages"]
    for messages in (client.messages, client.beta.messages):
        assert messages.count_tokens(model="thinker", messages=chat, tools=[WEATHER]).input_tokens == 113
    assert len(site.thinker.seen) == runs


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "No model is named `other`"),
        ({"model": "embedder"}, 400, "invalid_request_error", "makes embeddings"),
        ({"model": "down"}, 529, "overloaded_error", "in a message batch"),
        ({"max_tokens": -1}, 400, "invalid_request_error", "`max_tokens` must be"),
        ({"output_config": {"format": BAD_FORMAT}}, 400, "invalid_request_error", "`output_config.format` has a"),
        (ask("word " * 9000), 400, "invalid_request_error", "prompt is too long"),
        (ask("!fail"), 500, "api_error", "failed this request"),
        (ask([IMAGE], system="Hi"), 400, "invalid_request_error", "`messages[0].content` has an image, but"),
    ],
)
def test_errors_have_anthropics_shape(client, fields, status, kind, words):
    for stream in (False, True):
        with pytest.raises(anthropic.APIStatusError) as raised:
            client.with_options(max_retries=0).messages.create(**ask() | fields, stream=stream)
        error = raised.value
        assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
        assert words in error.body["error"]["message"] and error.request_id == error.body["request_id"]


def test_a_failure_after_the_first_token_is_an_error_event(client):
    with pytest.raises(anthropic.APIStatusError, match="failed this request") as raised:
        streamed(client, **ask("one two !fail"))
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (200, "api_error")


def test_the_key_comes_in_either_header_and_keeps_its_rules(site, client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**ask())
    assert site.http.post("/v1/messages", json=ask()).status_code == 200
    _, secret = site.store.keys.create("bob", models=("m",), requests_per_minute=1)
    limited = client.with_options(api_key=secret, max_retries=0)
    with pytest.raises(anthropic.PermissionDeniedError):
        limited.messages.create(**ask(model="thinker"))
    with pytest.raises(anthropic.RateLimitError) as raised:
        for _ in range(3):
            limited.messages.create(**ask())
    assert int(raised.value.response.headers["retry-after"]) > 0
    assert site.client(None).get("/admin/keys", headers={"x-api-key": site.admin_key}).status_code == 401


def test_an_unknown_route_and_a_malformed_body_get_anthropics_errors(site):
    assert site.http.get("/v1/messages/nothing").json()["error"]["type"] == "not_found_error"
    for path in ("/v1/messages", "/v1/messages/count_tokens", "/v1/messages/batches"):
        for body in (b"", b"[]", b"{}", json.dumps(ask("\ud800")).encode()):
            answer = site.http.post(path, content=body)
            assert (answer.status_code, answer.json()["type"]) == (400, "error")


def test_models_are_listed_in_the_format_of_the_client_that_asks(site, client):
    names = [model.id for model in client.models.list(limit=1)]
    assert sorted(names) == sorted(["m", site.alias, "thinker", "down"])
    assert [model.id for model in client.beta.models.list(before_id=names[-1], limit=1)] == names[-2::-1]
    model = client.models.retrieve(site.alias)
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", site.alias, 8192)
    with pytest.raises(anthropic.NotFoundError):
        client.models.retrieve("other")
    assert site.http.get("/v1/models").json()["object"] == "list"

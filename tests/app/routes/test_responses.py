"""The Responses API, flex, and the binding's routes."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from slackwater.app import http_io
from slackwater.core.events import OPENAI_EVENTS
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from tests.support.services import wait_for

TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}
REPLY = '<think> Hm. </think> Calling now. <tool_call> {"name": "f", "arguments": {"a": 1}} </tool_call>'


def ended(client, response):
    return wait_for(
        lambda: (now := client.responses.retrieve(response.id)).status not in ("queued", "in_progress") and now
    )


def test_a_tool_loop_is_the_same_plain_streamed_and_in_the_background(site):
    backend, client = site.worker(reasoning=True), site.openai()
    ask = {"model": "m", "input": REPLY, "instructions": "Be brief.", "tools": [TOOL], "metadata": {"k": "v"}}
    with client.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    for response in (
        client.responses.create(**ask),
        streamed,
        ended(client, client.responses.create(**ask, background=True)),
    ):
        thought, message, call = Response.model_validate(response.to_dict(warnings=False)).output
        assert (thought.content[0].text, response.output_text, call.arguments) == ("Hm.", "Calling now.", '{"a": 1}')
        assert (response.status, response.metadata, response.tools[0].name) == ("completed", {"k": "v"}, "f")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    assert (
        client.responses.create(
            model="m", input=[{"role": "user", "content": "Go"}, thought, message, call, result]
        ).output_text
        == "Done."
    )
    _, turn, answer = backend.seen[-1][0].messages
    assert (turn["reasoning_content"], turn["content"], turn["tool_calls"][0]["id"]) == (
        "Hm.",
        "Calling now.",
        answer["tool_call_id"],
    )

    data = [
        line[6:]
        for line in site.http.post("/v1/responses", json=ask | {"stream": True}).iter_lines()
        if line[:5] == "data:"
    ]
    events = [TypeAdapter(ResponseStreamEvent).validate_json(each) for each in data]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_structured_output_is_parsed_and_a_cut_answer_is_incomplete(shared):
    class Fruit(openai.BaseModel):
        name: str

    client = shared.openai()
    assert client.responses.parse(model="m", input='{"name": "pear"}', text_format=Fruit).output_parsed.name == "pear"
    assert shared.backend.seen[-1][0].schema["required"] == ["name"]
    cut = client.responses.create(model="m", input="a b c", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"background": True, "stream": True}, "stream"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(shared, extra, named):
    refused = shared.http.post("/v1/responses", json={"model": "m", "input": "a"} | extra)
    assert refused.status_code == 400 and named in refused.json()["error"]["message"]


def test_each_end_of_a_background_response_has_its_status_and_its_event(start, receiver):
    site = start(webhook_allow=("127.0.0.1",))
    client = site.openai()
    secret = client.webhooks.create(name="a", url=receiver.url, event_types=list(OPENAI_EVENTS)).signing_secret
    asks = {"completed": "a", "incomplete": "a b c", "failed": "!fail", "cancelled": "!block"}
    made = {
        status: client.responses.create(model="m", input=text, max_output_tokens=2, background=True)
        for status, text in asks.items()
    }
    assert {response.status for response in made.values()} == {"queued"}
    site.worker()
    site.tasks()
    assert [client.responses.cancel(made["cancelled"].id).status for _ in range(2)] == ["cancelled"] * 2
    assert [ended(client, response).status for response in made.values()] == list(made)
    events = [client.webhooks.unwrap(post.body, post.headers, secret=secret) for post in receiver.wait(count=4)]
    assert {event.type: event.data.id for event in events} == {
        f"response.{status}": each.id for status, each in made.items()
    }
    client.responses.delete(made["failed"].id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(made["failed"].id)


def test_a_flex_stream_is_kept_alive_while_it_waits_and_names_its_tier(site, monkeypatch):
    monkeypatch.setattr(http_io, "KEEP_ALIVE_S", 0.05)
    site.store.catalogue.set_controls("m", Controls(paused=True))
    backend, ask = site.worker(), {"model": "m", "messages": [{"role": "user", "content": "a b"}]}
    with site.http.stream(
        "POST", "/v1/chat/completions", json=ask | {"service_tier": "flex", "stream": True}
    ) as stream:
        lines = filter(None, stream.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        assert site.openai().chat.completions.create(**ask, service_tier="priority").service_tier == "default"
        site.store.catalogue.set_controls("m", Controls())
        first = json.loads(next(line for line in lines if line.startswith("data"))[6:])
    assert (first["service_tier"], backend.seen[0][1]) == ("flex", Tier.FLEX)


def test_the_bindings_routes_answer_without_an_envelope(shared):
    def run(inputs, model="m", **options):
        return shared.http.post(
            "/run?version=3", json={"inputs": inputs, "options": options}, headers={"cf-consn-model-id": model}
        )

    assert run({"prompt": "a b"}, f"prefix:{shared.alias}").json()["response"] == "a b"
    job = run({"requests": [{"prompt": "c"}]}, queueRequest=True).json()
    (response,) = wait_for(lambda: run({"request_id": job["request_id"]}).json().get("responses"))
    assert (job["status"], response["result"]["response"]) == ("queued", "c")
    assert run({"prompt": "a"}, "nothing").json()["errors"][0]["code"] == 5007
    assert len(shared.http.get("/ai-api/models/search").json()["result"]) == 2

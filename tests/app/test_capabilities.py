"""Tools, schemas, reasoning, images and encoders, as each dialect carries them."""

import json

import openai
import pytest

from slackwater.core.models import Capabilities, ModelInfo
from tests.support.images import image_file, image_part
from tests.support.schemas import doubling

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALLS = "".join(
    f'<tool_call> {{"name": "weather", "arguments": {{"city": "{c}"}}}} </tool_call>' for c in ("Oslo", "Rome")
)


def says(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def site(shared):
    shared.thinker = shared.worker(name="thinker", model="thinker", reasoning=True, vision=True)
    shared.worker(name="embedder", model="embedder", task="embed")
    shared.worker(name="ranker", model="ranker", task="rerank")
    shared.store.catalogue.set_aliases({"bge": "embedder"}, of=["embedder"], pooling={"bge": "cls"})
    shared.http.get("/v1/models")
    return shared


def test_reasoning_and_parallel_calls_are_the_same_plain_streamed_and_queued(site):
    ask = {
        "messages": says(f"<think> Two cities. </think> Looking. {CALLS}"),
        "tools": [{"type": "function", "function": WEATHER}],
    }
    plain = site.openai().chat.completions.create(model="thinker", **ask)
    with site.openai().chat.completions.stream(model="thinker", **ask) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    batch = site.run({"requests": [ask | {"tools": [WEATHER]}]}, "?queueRequest=true", "thinker").json()["result"]
    queued = site.finished(batch["request_id"])["responses"][0]["result"]

    ids = set()
    for (choice,) in (plain.to_dict()["choices"], streamed.to_dict()["choices"], queued["choices"]):
        message = choice["message"]
        assert (choice["finish_reason"], message["reasoning_content"], message["content"]) == (
            "tool_calls",
            "Two cities.",
            "Looking.",
        )
        assert [json.loads(call["function"]["arguments"])["city"] for call in message["tool_calls"]] == ["Oslo", "Rome"]
        ids |= {call["id"] for call in message["tool_calls"]}
    assert len(ids) == 6 and len(pieces) == 4
    assert [(call["name"], call["arguments"]) for call in queued["tool_calls"]][1] == ("weather", {"city": "Rome"})


def test_a_second_round_keeps_the_clients_ids_and_none_hides_the_tools(site):
    call = {"id": "mine", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "mine", "content": [{"type": "text", "text": "Rain."}]}
    messages = [*says("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    answer = site.run({"messages": messages, "tools": [WEATHER], "tool_choice": "none"}).json()["result"]
    request = site.backend.seen[-1][0]
    assert (answer["response"], request.tools, request.messages[1]["tool_calls"]) == ("Rain.", None, [call])
    assert "tool_calls" not in answer


@pytest.mark.parametrize("schema", [{"type": "object"}, {"name": "n", "strict": True, "schema": {"type": "object"}}])
def test_response_is_the_parsed_value_and_null_once_it_is_cut(site, schema):
    ask = {
        "prompt": '{"a": [1, 123456789012345678901234567890]}',
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    assert site.run(ask).json()["result"]["response"] == json.loads(ask["prompt"])
    assert site.backend.seen[-1][0].schema == {"type": "object"}
    cut = site.run(ask | {"prompt": "12 34", "max_tokens": 1}).json()["result"]
    assert (cut["response"], cut["choices"][0]["finish_reason"]) == (None, "length")


def test_a_schema_that_cannot_be_enforced_is_refused_at_submit_with_the_reason(site):
    odd = {"type": "string", "pattern": "^(?!a)"}
    before, bad = len(site.batches()), {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": odd}}
    refused = site.run({"requests": [{"prompt": "a"}, bad]}, "?queueRequest=true")
    assert refused.status_code == 400 and len(site.batches()) == before
    assert all(word in refused.text for word in ("item 1", "response_format", "lookahead"))
    tools = {"prompt": "a", "tools": [{"name": "f", "parameters": {"properties": {"x": odd}}}]}
    assert site.run(tools).status_code == 200
    assert "tools[0]" in site.run(tools | {"tool_choice": "required"}).text


def test_an_image_keeps_its_place_and_needs_a_vision_model(site):
    content = [
        {"type": "text", "text": "Left"},
        image_part(image_file(), detail="low"),
        {"type": "text", "text": "right"},
    ]
    assert site.run({"messages": says(content)}, model="thinker").is_success
    left, image, right = site.thinker.seen[-1][0].parts(0)
    assert (left, image.low_detail, right) == ("Left", True, "right")
    assert site.run({"prompt": "What?", "image": list(image_file())}, model="thinker").is_success
    assert site.thinker.seen[-1][0].parts(0)[0].url == image.url
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        site.openai().chat.completions.create(model="m", messages=says(content))


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (lambda: b"not an image file", "not an image"),
        (lambda: image_file(format="BMP"), "PNG, JPEG"),
        (lambda: image_file(size=(8200, 8000), format="JPEG"), "pixels"),
        (lambda: image_file(size=(70_000, 1)), "on a side"),
        (lambda: "data:image/png,raw", "base64"),
        (lambda: "http://127.0.0.1:1/a.png", "--image-urls"),
    ],
)
def test_an_image_that_cannot_be_used_is_refused_by_its_cause(site, image, reason):
    refused = site.run({"messages": says([image_part(image())])}, model="thinker")
    assert refused.status_code == 400 and reason in refused.text


def test_remote_images_meet_the_address_guard_at_submit(start):
    site = start(image_urls="remote")
    site.store.catalogue.register(ModelInfo("vlm", 99, Capabilities(vision=True)))

    def ask(url):
        return site.run({"messages": says([image_part(url)])}, "?queueRequest=true", "vlm")

    assert "public address" in ask("http://127.0.0.1:1/a.png").text
    assert ask("https://images.invalid/a.png").status_code == 202


@pytest.mark.parametrize("encoding", ["float", "base64", openai.omit])
def test_the_openai_package_gets_embeddings(site, encoding):
    answer = site.openai().embeddings.create(model="embedder", input=["a", "bcd"], encoding_format=encoding)
    assert [each.embedding for each in answer.data] == (
        ["AACAPwAAAD8=", "AABAQAAAAD8="] if encoding == "base64" else [[1, 0.5], [3, 0.5]]
    )
    assert answer.usage.total_tokens == 2


def test_workers_ais_encoder_shapes_are_the_same_sync_and_queued(site):
    contexts = [{"text": "a"}, {"text": "bcd"}, {"text": "ef"}]
    cases = [
        ({"text": "ab"}, {"data": [[2, 0.5]], "shape": [1, 2], "pooling": "cls"}),
        ({"contexts": contexts[:1], "pooling": "mean"}, {"response": [[1, 0.5]], "shape": [1, 2], "pooling": "mean"}),
        (
            {"query": "q", "contexts": contexts, "top_k": 2},
            {"response": [{"id": 1, "score": 3}, {"id": 2, "score": 2}]},
        ),
    ]
    batch = site.run({"requests": [ask for ask, _ in cases]}, "?queueRequest=true", "bge").json()["result"][
        "request_id"
    ]
    for (ask, expected), queued in zip(cases, site.finished(batch)["responses"], strict=True):
        result = site.run(ask, model="bge").json()["result"]
        assert result == queued["result"] == expected | {"usage": result["usage"]}
    assert site.get(f"batches/{batch}/items")[0]["output"].startswith("2 numbers")
    ranked = site.http.post("/v1/rerank", json={"model": "ranker", "query": "q", "documents": ["a", "bc"]}).json()
    assert ranked["results"] == [{"index": 1, "relevance_score": 2}, {"index": 0, "relevance_score": 1}]


@pytest.mark.parametrize(
    ("model", "ask"), [("m", {"text": "a"}), ("embedder", {"prompt": "a"}), ("ranker", {"text": "a"})]
)
def test_a_request_for_another_task_is_refused_sync_and_queued(site, model, ask):
    for query in ("", "?queueRequest=true"):
        assert "does not suit" in site.run(ask, query, model).json()["errors"][0]["message"]


def test_both_listings_state_what_a_model_can_do(site):
    listed = {model.id: model.capabilities for model in site.openai().models.list()}
    assert listed["bge"] == ["embeddings", "rerank"] and {"vision", "reasoning"} == set(listed["thinker"]) - set(
        listed["m"]
    )
    (found,) = site.http.get(f"{site.ai}/models/search", params={"task": "Text Classification"}).json()["result"]
    assert found["name"] == "ranker" and {"property_id": "rerank", "value": "true"} in found["properties"]


@pytest.mark.parametrize("query", ["", "?queueRequest=true"])
def test_a_small_schema_that_needs_gigabytes_gets_a_400_that_names_the_limit(shared, query):
    answer = shared.run({"prompt": "a", "response_format": {"type": "json_schema", "json_schema": doubling()}}, query)
    assert answer.status_code == 400 and "limit of 2 s of CPU time or 128 MB" in answer.text

"""Workers AI's sync and streamed answers, envelopes and model search."""

import json

import pytest

from slackwater.core.models import ModelInfo

USAGE = {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4, "prompt_tokens_details": {"cached_tokens": 0}}


def chunks_of(answer):
    assert (answer.status_code, answer.headers["content-type"]) == (200, "text/event-stream")
    *events, done = [line.removeprefix("data: ") for line in answer.text.splitlines() if line]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def finish_reasons(chunks):
    choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    return [(choice["index"], choice["finish_reason"]) for choice in choices if choice["finish_reason"]]


def test_cloudflare_package_gets_both_response_and_choices(shared):
    result = shared.cloudflare().ai.run(
        shared.alias,
        account_id="a",
        messages=[{"role": "user", "content": "red pear"}],
        extra_headers={"x-session-affinity": "s"},
    )
    assert result["response"] == result["choices"][0]["message"]["content"] == "red pear"
    assert (result["model"], result["usage"]) == (shared.alias, USAGE)
    assert "tool_calls" not in result


@pytest.mark.parametrize("model", ["m", "@cf/moonshotai/kimi-k2.5", "@cf%2Fmoonshotai%2Fkimi-k2.5"])
def test_every_spelling_of_the_model_gets_an_enveloped_answer(shared, model):
    answer = shared.run({"prompt": "red pear"}, "?tags=a%2Cb&unknown=1", model)
    body = answer.json()
    assert answer.headers["content-type"] == "application/json"
    assert body.pop("result")["id"] == "chatcmpl-" + answer.headers["cf-ai-req-id"]
    assert body == {"success": True, "errors": [], "messages": []}


def test_legacy_stream_style_has_text_only_in_response_and_ends_once(shared):
    chunks = chunks_of(shared.run({"prompt": "red pear", "stream": True}))
    assert chunks[:-1] == [{"response": "red"}, {"response": " pear"}]
    assert (chunks[-1]["response"], chunks[-1]["usage"], chunks[-1]["choices"][0]["delta"]) == ("", USAGE, {})
    assert finish_reasons(chunks) == [(0, "stop")]


@pytest.mark.parametrize(
    ("model", "extra"), [("@cf/moonshotai/kimi-k2.5", {}), ("m", {"n": 2}), ("m", {"logprobs": True})]
)
def test_choices_stream_style_has_text_only_in_choices_and_ends_once(shared, model, extra):
    chunks = chunks_of(shared.run({"prompt": "red pear", "stream": True, **extra}, model=model))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    n = extra.get("n", 1)
    for index in range(n):
        assert "".join(each["delta"].get("content", "") for each in choices if each["index"] == index) == "red pear"
    assert not any("response" in chunk for chunk in chunks)
    assert finish_reasons(chunks) == [(index, "stop") for index in range(n)]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if chunk["usage"]] == [2 * n]


def test_cloudflare_package_reads_a_stream_with_unicode_line_breaks(shared):
    text = "north\u2028south\x85east \x00"
    with shared.cloudflare().ai.with_streaming_response.run("m", account_id="a", prompt=text, stream=True) as answer:
        events = [line.removeprefix("data: ") for line in answer.iter_lines() if line]
    assert "".join(json.loads(event)["response"] for event in events[:-1]) == text


@pytest.mark.parametrize("model", ["m", "@cf/moonshotai/kimi-k2.5"])
def test_failure_in_mid_stream_has_an_error_and_the_finish_reason_error(shared, model):
    chunks = chunks_of(shared.run({"prompt": "red !fail", "stream": True}, model=model))
    assert finish_reasons(chunks) == [(0, "error")]
    assert chunks[-1]["error"]["message"] == "The script failed this request."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "prompt", "status", "code"),
    [("m", "fig " * 9000, 413, 5021), ("m", "!fail", 500, 4007), ("other", "hi", 400, 5007), ("m", "", 400, 5006)],
    ids=["too long", "fails", "unknown model", "empty"],
)
def test_failure_before_the_first_token_has_a_real_status(shared, stream, model, prompt, status, code):
    answer = shared.run({"prompt": prompt, "stream": stream}, model=model)
    body = answer.json()
    assert (answer.status_code, body["errors"][0]["code"], body["success"], body["result"]) == (
        status,
        code,
        False,
        None,
    )


def test_no_hidden_default_cuts_an_answer_and_a_cut_one_says_length(shared):
    whole = shared.run({"prompt": "fig" + " fig" * 599}).json()["result"]
    assert (whole["usage"]["completion_tokens"], whole["choices"][0]["finish_reason"]) == (600, "stop")
    cut = {"prompt": "a b c", "max_tokens": 2}
    assert shared.run(cut).json()["result"]["choices"][0]["finish_reason"] == "length"
    assert finish_reasons(chunks_of(shared.run({**cut, "stream": True}))) == [(0, "length")]


def test_second_round_of_a_tool_loop_runs_with_its_ids_unchanged(shared):
    calls = [{"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    messages = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "functions.f:0", "content": [{"type": "text", "text": "sunny"}]},
    ]
    assert shared.run({"messages": messages}).json()["result"]["response"] == "sunny"
    assert shared.backend.seen[-1][0].messages == [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "functions.f:0", "content": "sunny"},
    ]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "{ai}/nothing", 400), ("GET", "{ai}/v1/nothing", 400), ("GET", "{ai}/run/m", 405), ("GET", "/x", 404)],
)
def test_unknown_route_gets_an_envelope(shared, method, path, status):
    answer = shared.http.request(method, path.format(ai=shared.ai))
    assert (answer.status_code, answer.json()["errors"][0]["code"]) == (status, 7000)


def test_model_search_pages_to_an_end_and_filters(site):
    site.store.catalogue.register(ModelInfo("org/other", 64))
    models = site.cloudflare().ai.models

    def names(**query):
        return sorted(entry["name"] for entry in models.list(account_id="a", **query))

    assert names(per_page=2) == names(task="Text Generation") == [site.alias, "m", "org/other"]
    assert names(search="KIMI") == names(author="moonshotai") == [site.alias]
    assert names(task="Text Embeddings") == []
    (entry,) = models.list(account_id="a", search="other")
    assert {"property_id": "context_window", "value": "64"} in entry["properties"]
    assert "messages" in site.http.get(f"{site.ai}/models/schema?model=m").json()["result"]["input"]["properties"]

"""A client's fields on their way through the gateway, the store and the worker to an attached server, and back."""

import json

import pytest

from tests.support.answers import CHAT, Api
from tests.support.services import wait_for
from tests.workers.backends.attached.doubles import Embedder, Vllm, attached_worker

HI = {"messages": [{"role": "user", "content": "Count"}]}
TRACE = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
FIELDS = {"min_p": 0.1, "return_token_ids": True, "novel": {"a": [1, None, "\x00"]}}
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 1}}
SCRIPT = [
    {"choices": [{"delta": {"role": "assistant", "content": ""}}], "prompt_token_ids": [5], "fingerprint": "f"},
    {"choices": [{"delta": {"reasoning": "H"}, "token_ids": [6]}], "fingerprint": "f"},
    {"choices": [{"delta": {"reasoning": "m", "content": "a"}, "token_ids": [7]}], "kv_transfer_params": {"a": 1}},
    {"choices": [{"delta": {}, "token_ids": [8], "finish_reason": "stop", "stop_reason": 8}]},
    {"choices": [], "usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 1, "multimodal_tokens": 0}}},
]


@pytest.fixture
def server():
    server = Vllm()
    server.adapters = ["pirate"]
    return server


def api_of(site, model="m"):
    return site.stack.enter_context(Api(site.url, site.secret, model, TRACE))


def each_way(site, body, model="m"):
    """The answers: live, flex, in a batch file, on `ai/run`, and queued there."""
    api = api_of(site, model)
    yield api.ask(CHAT, body)
    yield api.ask(CHAT, body | {"service_tier": "flex"})
    yield api.queue(CHAT, body)
    yield site.run(body, model=model, headers=TRACE).json()["result"]
    submit = body | {"external_reference": "a", "tags": ["a"]}
    queued = site.run(submit, "?queueRequest=true", model, headers=TRACE).json()["result"]["request_id"]
    yield site.finished(queued)["responses"][0]["result"]


def test_fields_and_the_trace_reach_the_server_and_its_fields_the_client(site_on_each_database, server):
    site, server.script = site_on_each_database, SCRIPT
    with attached_worker(site, server):
        answers = list(each_way(site, HI | FIELDS | {"priority": -5, "cache_salt": "bob's"}))
    for body, headers in zip(server.bodies, server.headers, strict=True):
        ours = {"model", "messages", "stream", "stream_options", "cache_salt", "priority", "temperature"}
        assert {name: value for name, value in body.items() if name not in ours} == FIELDS
        assert body.get("priority", 0) >= 0 and body["cache_salt"] != "bob's"
        assert {name: headers[name] for name in TRACE} == TRACE
    assert [body.get("temperature") for body in server.bodies] == [None, None, None, 0.6, 0.6]
    for answer in answers:
        (choice,), usage = answer["choices"], answer["usage"]
        assert (answer["prompt_token_ids"], answer["fingerprint"], answer["object"]) == ([5], "f", "chat.completion")
        assert (choice["token_ids"], choice["stop_reason"], choice["finish_reason"]) == ([6, 7, 8], 8, "stop")
        assert choice["message"]["reasoning"] == choice["message"]["reasoning_content"] == "Hm"
        assert usage["completion_tokens_details"] == {"reasoning_tokens": 1} and "kv_transfer_params" not in answer
        assert usage["prompt_tokens_details"] == {"cached_tokens": 1, "multimodal_tokens": 0}


def test_a_stream_has_the_servers_fields_in_the_chunks_that_they_belong_to(site, server):
    server.script = SCRIPT
    with attached_worker(site, server):
        *chunks, last = api_of(site).stream(CHAT, HI)
        *_, of_two = api_of(site).stream(CHAT, HI | {"n": 2})
        older = site.run(HI | {"stream": True}).text.split("data: ")[-2]
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [[5], None, None]
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[6], [7], [8]]
    assert [chunk["choices"][0].get("stop_reason") for chunk in chunks] == [None, None, 8]
    assert [each["usage"]["completion_tokens_details"]["reasoning_tokens"] for each in (last, of_two)] == [1, 2]
    assert json.loads(older)["choices"][0]["token_ids"] == [6, 7, 8]


def test_a_field_that_only_a_whole_response_has_comes_back_live_and_queued(site, server):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    choice = {"message": {"content": "a", "tool_calls": calls}, "finish_reason": "repetition"}
    server.whole = {"choices": [choice], "prompt_logprobs": [None, {"5": {"logprob": -1.0}}], "usage": USAGE}
    with attached_worker(site, server):
        answers = list(each_way(site, HI | {"prompt_logprobs": 1}))
    for answer in answers:
        (choice,) = answer["choices"]
        assert (answer["prompt_logprobs"], choice["finish_reason"]) == (server.whole["prompt_logprobs"], "repetition")
        assert [call["id"] for call in choice["message"]["tool_calls"]] == ["f", "g"]


def test_a_lora_adapter_is_listed_called_and_queued(site, server):
    with attached_worker(site, server):
        assert {answer["model"] for answer in each_way(site, HI, "pirate")} == {"pirate"}
        api_of(site, site.alias).ask(CHAT, HI)
    assert [body["model"] for body in server.bodies] == ["pirate"] * 5 + ["theirs"]
    assert "pirate" in [model["id"] for model in site.http.get("/v1/models").json()["data"]]


def test_embeddings_and_background_responses_carry_fields_and_the_trace(site, server):
    body = {"model": "m", "input": "Count", "novel": 1}
    with attached_worker(site, server):
        ids = [
            site.http.post("/v1/responses", json=body | {"background": True}, headers=headers).json()["id"]
            for headers in (TRACE | {"idempotency-key": "a"}, {"idempotency-key": "a"})
        ]
        site.finished(site.batches()[0].id)
    with attached_worker(site, embedder := Embedder()):
        api_of(site).queue("/v1/embeddings", body)
    assert ids[0] == ids[1]
    for each in (server, embedder):
        assert (each.bodies[-1]["novel"], each.headers[-1]["traceparent"]) == (1, TRACE["traceparent"])


def test_a_webhook_secret_and_a_malformed_trace_stay_here(site, server):
    hook = {"webhook_url": "http://127.0.0.1:1/", "webhook_secret": "whsec_" + "A" * 32, "queueRequest": True}
    with attached_worker(site, server):
        queued = site.admin.post(f"{site.ai}/run/m", json=HI | hook, headers={"traceparent": "a"})
        wait_for(lambda: server.bodies)
    assert queued.status_code == 202 and hook.keys().isdisjoint(server.bodies[0])
    assert "traceparent" not in server.headers[0]


def test_too_much_to_forward_is_refused_and_the_native_engine_refuses_and_ignores_as_before(site, server):
    def errors(fields):
        bodies = (HI | fields, {"queueRequest": True, "requests": [HI | fields]})
        return [(answer.status_code, answer.json()["errors"]) for answer in map(site.run, bodies)]

    large, many = {"novel": "a" * (1 << 20)}, dict.fromkeys(map(str, range(129)), 1)
    with attached_worker(site, server):
        assert [status for fields in (large, many) for status, _ in errors(fields)] == [413] * 4
    site.worker()
    site.http.get("/v1/models")
    assert errors(large | many) == [(200, []), (202, [])]
    live, queued = (found[0]["message"] for _, found in errors({"bad_words": ["a"]}))
    assert live == "`bad_words` is not supported; leave it out." and queued == f"In item 0 of `requests`, {live}"

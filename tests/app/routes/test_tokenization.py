"""`/tokenize` and `/detokenize`, through a gateway and a worker to an attached server."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from slackwater.core.models import ModelInfo
from slackwater.protocol import internal
from slackwater.protocol.common.limits import MB
from slackwater.workers.backends.shared_slots import SharedSlots
from slackwater.workers.main import run_worker
from tests.support.images import image_file, image_part
from tests.support.scripted import ScriptedProbe
from tests.workers.backends.attached.doubles import Ollama, Vllm, attached

ANSWER = '{"tokens": [1, 2],  "new_field": 1.50, "prompt": "é"}'
NOWHERE = "http://127.0.0.1:9/cat.png"


class Tokenizer(Vllm):
    def __init__(self):
        super().__init__()
        self.asked, self.reply = [], (200, ANSWER)

    async def answer(self, request):
        if not request.path.endswith("tokenize"):
            return await super().answer(request)
        self.traceparent = request.headers.get("traceparent")
        self.asked.append((request.path, await request.json()))
        return web.Response(status=self.reply[0], text=self.reply[1])


def attach(site, server):
    @asynccontextmanager
    async def working():
        async with attached(server) as backend:
            ready, stop, shared = asyncio.Event(), asyncio.Event(), SharedSlots(backend, 2)
            task = asyncio.create_task(
                run_worker(site.settings, "attached", site.store, shared, ScriptedProbe(), stop, ready.set)
            )
            await ready.wait()
            yield server
            stop.set()
            await task

    portal = site.stack.enter_context(start_blocking_portal())
    return site.stack.enter_context(portal.wrap_async_context_manager(working()))


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts), "name": "alice"}]}


def refusal(answer):
    return answer.status_code, answer.json()["error"]["param"]


def test_bodies_and_answers_pass_unchanged_but_for_the_name_of_the_model(site):
    server = attach(site, Tokenizer())
    for path, fields in [
        ("/tokenize", {"prompt": "A pear.", "return_token_strs": True}),
        ("/tokenize", chat({"type": "text", "text": "What is it?"}, image_part(image_file(), detail="low"))),
        ("/v1/tokenize", {"prompt": ["A pear.", "A fig."]}),
        ("/tokenize", {"content": ["A pear.", 7], "with_pieces": True}),
        ("/detokenize", {"tokens": [1, 2]}),
    ]:
        for named in ({"model": site.alias}, {}):
            assert site.http.post(path, json=fields | named).raise_for_status().text == ANSWER
            assert server.asked.pop() == (path.removeprefix("/v1"), fields | {"model": "theirs"})
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    site.http.post("/tokenize", json={"prompt": "a"}, headers={"traceparent": trace}).raise_for_status()
    assert server.traceparent == trace

    for reply, status, text in [
        ((400, '{"error": {"message": "no such token"}}'), 400, "no such token"),
        ((503, ""), 429, "did not answer"),
        ((500, "broken"), 500, "HTTP 500"),
        ((200, "<html>"), 500, "no JSON object"),
    ]:
        server.reply = reply
        answer = site.http.post("/detokenize", json={"tokens": [1]})
        assert (answer.status_code, text in answer.json()["error"]["message"]) == (status, True)


def test_the_server_gets_no_url_to_fetch_and_no_template_to_run(site):
    server = attach(site, Tokenizer())
    for body, param in [
        (chat(image_part(NOWHERE)), "messages[0].content"),
        (chat({"type": "video_url", "video_url": {"url": NOWHERE}}), "messages[0].content[0]"),
        (chat({"image_url": NOWHERE}), "messages[0].content[0].type"),
        ({"prompt": "a", "image_data": NOWHERE}, "image_data"),
        ({"prompt": "a", "chat_template": "{{ 1 }}"}, "chat_template"),
        ({"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
    ]:
        assert refusal(site.http.post("/tokenize", json=body)) == (400, param)
    assert server.asked == []

    text = {"type": "text", "text": "a"}
    body = chat(text | {"uuid": "1", "image_url": NOWHERE}) | {"bootstrap_host": "127.0.0.1"}
    site.http.post("/tokenize", json=body).raise_for_status()
    assert server.asked == [("/tokenize", chat(text) | {"model": "theirs"})]


def test_keys_and_limits_hold_as_on_other_live_routes(start):
    site = start(max_request_mb=1)
    site.store.catalogue.register(ModelInfo("other", 64))
    server, body = attach(site, Tokenizer()), {"model": "m", "prompt": "word " * 100}
    assert site.client("wrong").post("/tokenize", json=body).json()["error"]["code"] == "invalid_api_key"
    assert site.new_key(models=["other"])[0].post("/tokenize", json=body).status_code == 403
    assert site.http.post("/tokenize", json=body | {"model": "unknown"}).status_code == 404
    assert refusal(site.http.post("/tokenize", json={"prompt": "a"})) == (400, "model")
    assert site.http.post("/tokenize", json=body | {"prompt": "a" * MB}).status_code == 413
    assert server.asked == []
    for limit in ({"requests_per_minute": 1}, {"tokens_per_minute": 100}):
        client, _ = site.new_key(**limit)
        assert [client.post("/tokenize", json=body).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("name", ["Ollama", "the built-in engine"])
def test_a_backend_without_the_route_is_named(site, name):
    attach(site, Ollama()) if name == "Ollama" else site.worker()
    answer = site.http.post("/tokenize", json={"model": "m", "prompt": "a"})
    assert (answer.status_code, f"{name}, which has no /tokenize" in answer.text) == (400, True)


def test_a_worker_of_an_earlier_release_is_not_taken_for_broken(site, monkeypatch, caplog):
    monkeypatch.setattr(internal, "PATHS", internal.PATHS - {internal.TOKENIZER_PATH})
    site.worker()
    answer = site.http.post("/tokenize", json={"model": "m", "prompt": "a"})
    assert (answer.status_code, "upgrade them" in answer.text) == (429, True)
    assert "refused a call" not in caplog.text


COUNTED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f", "input_schema": {}}]}


def test_vllm_counts_the_chat_of_an_anthropic_client(site):
    server = attach(site, Tokenizer())
    assert site.http.post("/v1/messages/count_tokens", json=COUNTED).json() == {"input_tokens": 2}
    ((path, body),) = server.asked
    assert (path, body["messages"], body["tools"][0]["function"]["name"]) == ("/tokenize", COUNTED["messages"], "f")


def test_a_server_that_cannot_count_a_chat_is_named(site):
    attach(site, Ollama())
    answer = site.http.post("/v1/messages/count_tokens", json=COUNTED)
    assert (answer.status_code, "Ollama, which cannot count" in answer.json()["error"]["message"]) == (400, True)

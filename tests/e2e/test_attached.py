"""`slackwater serve --attach`, before a real llama-server."""

import itertools
import json
import time

import pytest
from openai import OpenAI

from tests.support.llama_cpp import LlamaServer
from tests.support.services import free_port, wait_for
from tests.support.serving import Serve, slackwater

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llama():
    with LlamaServer() as server:
        yield server


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("serve"), "--attach", f"m={llama.url}", "--attach-key", llama.key) as server:
        server.start()
        yield server


def progress(server, batch):
    return server.request("GET", f"/client/v4/accounts/test/ai/batches/{batch}").json()["result"]


def test_plain_streamed_and_queued_answers_agree_with_no_torch_loaded(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ask = {"messages": FRANCE, "temperature": 0, "max_tokens": 10}
    with OpenAI(base_url=f"{server.url}/v1", api_key=server.key) as client:
        plain = client.chat.completions.create(model="m", **ask)
        *chunks, last = client.chat.completions.create(
            model="m", stream=True, stream_options={"include_usage": True}, **ask
        )
    shape = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    bound = ask | {"max_tokens": 40, "response_format": {"type": "json_schema", "json_schema": shape}}
    queued, too_long, structured = server.responses(server.submit([ask, {"prompt": "word " * 600}, bound], "m"))

    assert "Paris" in (text := plain.choices[0].message.content)
    assert text == "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == queued["result"]["response"]
    assert last.usage.total_tokens == plain.usage.total_tokens and last.usage.prompt_tokens_details.cached_tokens > 20
    assert not too_long["success"] and "context length" in json.dumps(too_long)
    assert structured["result"]["response"] == {"city": "Paris"}
    assert not any("libtorch" in each.path for child in server.children().values() for each in child.memory_maps())


def test_a_prompt_that_is_fed_in_slices_gets_the_same_answer_and_is_not_billed_as_cached(server):
    ask = {
        "prompt": "Tides rise and fall. " * 12 + "The capital of France is",
        "raw": True,
        "temperature": 0,
        "max_tokens": 3,
    }
    server.run({"messages": FRANCE, "max_tokens": 1}, "m")  # Slices are for when live traffic is about.
    (queued,) = server.responses(server.submit([ask | {"logprobs": True}], "m"))
    result = queued["result"]
    assert (
        result["response"] == server.run(ask, "m").json()["result"]["response"]
        and result["choices"][0]["logprobs"]["content"]
    )
    assert result["usage"]["prompt_tokens"] > 60 and result["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.slow
def test_a_long_item_goes_on_from_its_tokens_between_live_requests(server):
    story = {
        "messages": [{"role": "user", "content": "Count to 100."}],
        "temperature": 0,
        "max_tokens": 40,
        "ignore_eos": True,
    }
    alone, batch, interruptions = server.run(story, "m").json()["result"], server.submit([story], "m"), []

    def interrupt():
        interruptions.append(server.run({"messages": FRANCE, "max_tokens": 1}, "m").raise_for_status())
        time.sleep(0.4)  # Far less than the item takes.
        return not progress(server, batch)["progress"]["pending"]

    wait_for(interrupt, 120)
    result = server.responses(batch)[0]["result"]
    assert len(interruptions) > 1 and result["response"] == alone["response"]
    assert result["usage"]["total_tokens"] == alone["usage"]["total_tokens"]


@pytest.mark.slow
def test_a_token_target_lets_queued_items_finish_beside_a_live_stream(server):
    def snapshot():
        return server.request("GET", "/admin/overview").json()["replicas"][0]["snapshot"] or {}

    items = [
        {"prompt": f"{number} and one is", "raw": True, "max_tokens": 12, "ignore_eos": True} for number in range(3)
    ]
    live = {"model": "m", "prompt": "Once", "max_tokens": 480, "ignore_eos": True, "stream": True}
    server.steer(slack=0)
    try:
        with server.stream("/v1/completions", live) as response:
            tokens = filter(None, response.iter_lines())
            next(tokens)
            batch = server.submit(items, "m")
            assert len(list(itertools.islice(tokens, 60))) == 60
            assert progress(server, batch)["progress"]["pending"] == 3
            server.steer(token_target_ms=10_000)
            wait_for(lambda: not progress(server, batch)["progress"]["pending"], 120)
            wait_for(lambda: snapshot().get("sync_requests"))  # The live stream has not ended.
    finally:
        server.steer(slack=0.05, token_target_ms=None)
    assert progress(server, batch)["usage"]["completion_tokens"] == 3 * 12
    assert snapshot()["target_estimates"]


@pytest.mark.slow
def test_killing_the_server_in_mid_batch_loses_nothing(server, llama):
    items = [
        {"prompt": f"{number} plus one is", "raw": True, "max_tokens": 6, "ignore_eos": True} for number in range(24)
    ]
    batch = server.submit(items, "m")
    wait_for(lambda: progress(server, batch)["progress"]["succeeded"])
    llama.process.kill()
    wait_for(lambda: server.request("GET", "/health/ready?model=m").is_error)
    assert progress(server, batch)["progress"]["pending"] and server.run({"prompt": "Hi"}, "m").is_error
    late = server.submit(items[:1], "m")
    llama.stop()
    llama.start()
    assert all(each["success"] for each in server.responses(batch) + server.responses(late))
    assert progress(server, batch)["usage"]["completion_tokens"] == 6 * 24


def test_doctor_names_each_server_its_promises_and_what_is_wrong(llama, tmp_path):
    flags = ["--data-dir", tmp_path, "--attach", f"m={llama.url}", "--attach-key", f"m={llama.key}"]
    well = slackwater("doctor", *flags)
    assert well.returncode == 0 and all(words in well.stdout for words in ("llama.cpp with", "gauges", "--batch-size"))
    nowhere = f"127.0.0.1:{free_port()}"
    ill = slackwater(
        "doctor",
        *flags,
        "--attach",
        f"a={llama.url}",
        "--attach",
        f"b=http://{nowhere}",
        "--redis-url",
        f"redis://{nowhere}",
    )
    assert ill.returncode == 1 and all(words in ill.stdout for words in ("--attach-key", "start it", "--redis-url"))

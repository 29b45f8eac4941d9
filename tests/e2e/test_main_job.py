"""The whole service with the real model, through the official clients, on each database."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from cloudflare import Cloudflare
from openai import OpenAI

from slackwater.store.accounts.keys import new_webhook_secret
from slackwater.workers.heartbeat import HEARTBEAT_S
from tests.support.anthropic_clients import check_a_real_model
from tests.support.services import Redis, wait_for
from tests.support.serving import MODEL, Serve, environment, slackwater

ALIAS = "@cf/moonshotai/kimi-k2.5"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql and redis", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    with ExitStack() as stack:
        variables = {}
        if request.param != "sqlite":
            variables["SLACKWATER_DATABASE_URL"] = stack.enter_context(request.getfixturevalue("postgres").database())
            variables["SLACKWATER_REDIS_URL"] = stack.enter_context(Redis()).url
        flags = ["--alias", f"{ALIAS}={MODEL}", "--context-length", "512", "--slots", "4"]
        server = stack.enter_context(Serve(tmp_path_factory.mktemp("serve"), *flags, **variables))
        server.start()
        yield server


@pytest.fixture
def on_sqlite(request):
    if request.node.callspec.params["server"] != "sqlite":
        pytest.skip("the database plays no part in it")


once = pytest.mark.usefixtures("on_sqlite")


def capital_of(country):
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    return {"messages": messages, "temperature": 0, "max_tokens": 12}


def test_the_cloudflare_package_queues_a_batch_and_the_webhook_is_signed(server, receiver):
    secret = new_webhook_secret()
    requests = [capital_of(country) | {"external_reference": country} for country in CAPITALS]
    with Cloudflare(api_token=server.key, base_url=f"{server.url}/client/v4") as client:
        body = {"requests": requests, "webhook_url": receiver.url, "webhook_secret": secret}
        job = client.ai.run(ALIAS, account_id="test", extra_query={"queueRequest": True}, extra_body=body)
        assert (job["status"], job["model"]) == ("queued", ALIAS)
        poll = {"request_id": job["request_id"]}
        responses = wait_for(lambda: client.ai.run(ALIAS, account_id="test", extra_body=poll).get("responses"))

    assert [(each["id"], each["external_reference"]) for each in responses] == list(enumerate(CAPITALS))
    for each in responses:
        assert CAPITALS[each["external_reference"]] in each["result"]["response"]
    for ending in ("batch.queued", "batch.succeeded"):
        assert receiver.wait(ending)[0].verify(secret)["payload"] == {"requestId": job["request_id"]}


def test_a_request_gives_the_same_text_plain_streamed_and_queued(server):
    request = capital_of("France")
    with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:
        text = client.chat.completions.create(model=MODEL, **request).choices[0].message.content
        chunks = list(client.chat.completions.create(model=MODEL, stream=True, **request))
    events = re.findall(r"^data: (\{.*)$", server.run(request | {"stream": True}).text, re.MULTILINE)

    assert "Paris" in text
    assert len(chunks) > 3
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert "".join(json.loads(event)["response"] for event in events) == text
    assert server.run(request).json()["result"]["response"] == text
    assert server.responses(server.submit([request]))[0]["result"]["response"] == text


def test_an_item_past_the_context_limit_fails_alone(server):
    responses = server.responses(server.submit([capital_of("Japan"), {"prompt": "fig " * 600}, capital_of("Italy")]))
    assert [each["success"] for each in responses] == [True, False, True]
    assert "512" in responses[1]["error"]["message"]


@once
@pytest.mark.parametrize("streamed", [False, True])
def test_the_openai_package_completes_a_two_round_tool_loop(server, streamed):
    country = {
        "type": "object",
        "properties": {"country": {"enum": ["France"]}},
        "required": ["country"],
        "additionalProperties": False,
    }
    ask = capital_of("France") | {
        "model": MODEL,
        "tools": [{"type": "function", "function": {"name": "capital", "parameters": country}}],
    }
    with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:

        def turn(**options):
            if not streamed:
                return client.chat.completions.create(**ask | options).choices[0]
            with client.chat.completions.stream(**ask | options) as stream:
                return stream.get_final_completion().choices[0]

        first = turn(tool_choice="required", parallel_tool_calls=False, max_tokens=60)
        (call,) = first.message.tool_calls
        assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"country": "France"})
        ask["messages"] += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "It is Paris."}]
        assert "Paris" in turn(tool_choice="none", max_tokens=40, stop="\n\n").message.content


@once
def test_the_code_scanning_example_prints_findings(server, tmp_path):
    (tmp_path / "small.py").write_text("eval(input())\n")
    (tmp_path / "large.py").write_text("x = 1\n" * 500)
    variables = environment(SLACKWATER_URL=server.url, SLACKWATER_API_KEY=server.key)
    large, small, *_ = subprocess.check_output(
        [sys.executable, "examples/scan_code.py", MODEL, tmp_path], env=variables, text=True
    ).splitlines()
    assert "not read" in large and "512" in large
    assert re.search(r"small.py: (low|medium|high|clean): ", small)


def test_the_printed_curl_lines_work_when_pasted(server):
    ask, submit, poll = (line for line in server.output.splitlines() if "curl " in line)

    def paste(script):
        shell = subprocess.run(["sh", "-ec", script], env=environment(), capture_output=True, check=True, timeout=120)
        return json.loads(shell.stdout)["result"]

    assert "first-run model" in server.output
    assert paste(ask)["response"]
    assert len(paste(f"{submit}\nuntil {poll} | grep responses; do sleep 0.2; done")["responses"]) == 2


def test_the_controls_command_pauses_the_queue_but_not_sync_requests(server):
    def controls(*flags):
        done = slackwater("controls", ALIAS, *flags, SLACKWATER_URL=server.url, SLACKWATER_DATA_DIR=server.data_dir)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    assert controls("--pause", "--max-queued", "2").items() >= {"paused": True, "max_queued": 2}.items()
    assert "slack" in controls("--slack", "-1")
    time.sleep(3 * HEARTBEAT_S)
    request_id = server.submit([capital_of("Japan")])
    assert server.run(capital_of("Italy")).is_success
    assert server.run({"request_id": request_id}).json()["result"]["status"] == "queued"
    assert controls("--resume", "--no-max-queued").items() >= {"paused": False, "max_queued": None}.items()
    assert "Tokyo" in server.responses(request_id)[0]["result"]["response"]


def test_after_kill_9_of_everything_each_item_has_one_result_and_the_webhook_comes(server, receiver):
    secret, key = new_webhook_secret(), server.key
    requests = [{"prompt": f"Count from {number}.", "max_tokens": 16, "ignore_eos": True} for number in range(24)]
    request_id = server.submit(requests, webhook_url=receiver.url, webhook_secret=secret)

    def stored():
        page = server.request("GET", f"/client/v4/accounts/test/ai/batches/{request_id}/results")
        return page.raise_for_status().json()["result"]["responses"]

    before = wait_for(stored)
    server.kill_everything()
    assert len(before) < 24
    assert receiver.of_type("batch.succeeded") == []
    server.start()
    responses = server.responses(request_id)

    assert server.key == key
    assert [(each["id"], each["success"]) for each in responses] == [(number, True) for number in range(24)]
    assert sorted(each["id"] for each in stored()) == list(range(24))
    # Sampling is unseeded, so an item that ran again would have other text.
    assert [responses[each["id"]] for each in before] == before
    assert server.run({"request_id": request_id}).json()["result"]["usage"]["completion_tokens"] == 24 * 16
    assert receiver.wait("batch.succeeded")[0].verify(secret)["payload"] == {"requestId": request_id}


@once
def test_a_final_message_is_continued_live_streamed_and_queued(server):
    request = capital_of("France") | {"max_tokens": 2}
    request["messages"].append({"role": "assistant", "content": "The capital of France is", "prefix": True})
    client = OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
    chunks = client.chat.completions.create(model=MODEL, stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " Paris."
    assert server.run(request).json()["result"]["response"] == " Paris."
    assert server.responses(server.submit([request]))[0]["result"]["response"] == " Paris."


@once
def test_the_anthropic_package(server):
    check_a_real_model(server, MODEL, names_stop_sequences=True)

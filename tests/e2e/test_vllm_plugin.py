"""`slackwater serve --attach`, before a real vLLM that has the scheduler plug-in. Live traffic goes straight to it."""

import itertools
import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import wait_for
from tests.support.serving import Serve, slackwater
from tests.support.vllm import VllmServer

pytestmark = pytest.mark.slow
ITEMS = [
    {"prompt": f"{number} and one is", "raw": True, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    for number in range(4)
]


@pytest.fixture(scope="module")
def vllm():
    with VllmServer("--max-num-seqs", 8, plugin=True) as server:
        yield server


@pytest.fixture(scope="module")
def direct(vllm):
    with httpx.Client(base_url=vllm.root, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def server(vllm, tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("serve"), "--attach", f"m={vllm.url}") as server:
        server.start()
        yield server


def metric(direct, name):
    families = text_string_to_metric_families(direct.get("/metrics").text)
    return sum(each.value for family in families for each in family.samples if each.name == f"vllm:{name}")


def pending(server, batch):
    return server.request("GET", f"/client/v4/accounts/test/ai/batches/{batch}").json()["result"]["progress"]["pending"]


def test_doctor_and_status_say_that_the_plug_in_is_on(vllm, server, tmp_path):
    doctor = slackwater("doctor", "--data-dir", tmp_path, "--attach", f"m={vllm.url}")
    assert doctor.returncode == 0 and "plug-in is on" in doctor.stdout
    wait_for(lambda: "plug-in" in slackwater("status", SLACKWATER_URL=server.url, SLACKWATER_API_KEY=server.key).stdout)


def test_a_direct_stream_holds_the_queue_until_a_target_lets_it_share_the_steps(vllm, server, direct):
    alone = [each["result"]["response"] for each in server.responses(server.submit(ITEMS, "m"))]
    server.steer(slack=0)
    batch = server.submit(ITEMS, "m")
    wait_for(lambda: metric(direct, "num_requests_running") == len(ITEMS))
    live = {"model": vllm.model, "prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with direct.stream("POST", "/v1/completions", json=live) as response:
        chunks = filter(None, response.iter_lines())
        assert len(list(itertools.islice(chunks, 80))) == 80
        assert pending(server, batch) == len(ITEMS) and metric(direct, "num_requests_running") == 1 + len(ITEMS)
        server.steer(token_target_ms=10_000)
        while pending(server, batch):
            assert json.loads(next(chunks).removeprefix("data:"))["choices"][0]["finish_reason"] is None
    assert [each["result"]["response"] for each in server.responses(batch)] == alone
    assert metric(direct, "num_preemptions_total") == 0
    assert metric(direct, "request_inference_time_seconds_sum") <= metric(direct, "e2e_request_latency_seconds_sum")


def test_a_pause_holds_running_items_inside_vllm_and_live_requests_go_on(vllm, server, direct):
    batch = server.submit([item | {"max_tokens": 150} for item in ITEMS], "m")
    wait_for(lambda: metric(direct, "num_requests_running") == len(ITEMS))
    server.steer(paused=True)

    def only_the_live_request_makes_tokens():
        before = metric(direct, "generation_tokens_total")
        server.run(ITEMS[0] | {"max_tokens": 5}, "m").raise_for_status()
        return metric(direct, "generation_tokens_total") == before + 5

    server.steer(token_target_ms=10_000)  # Without the pause, queued tokens would join every live step.
    wait_for(only_the_live_request_makes_tokens)
    assert pending(server, batch) == metric(direct, "num_requests_running") == len(ITEMS)
    server.steer(paused=False)
    assert [each["result"]["usage"]["completion_tokens"] for each in server.responses(batch)] == [150] * len(ITEMS)

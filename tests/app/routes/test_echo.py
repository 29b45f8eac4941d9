"""`echo`, and what else an answer says of its tokens, from the client to each kind of backend and back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from slackwater.core.requests import GenerateRequest, Sampling, Tier
from slackwater.core.results import Generation
from tests.support.answers import CHAT, COMPLETIONS, Api
from tests.support.services import wait_for
from tests.workers.backends.attached.doubles import Ollama, Sglang, Vllm, attached, attached_worker
from tests.workers.backends.attached.test_backend import in_loop

SCORED = {"prompt": "red pear", "echo": True, "logprobs": 0, "max_tokens": 0}
LOGPROBS = {
    "tokens": ["red", " pear"],
    "token_logprobs": [None, -1.0],
    "top_logprobs": [None, {" pear": -1.0}],
    "text_offset": [0, 3],
}


def api_of(site):
    return site.stack.enter_context(Api(site.url, site.secret, "m"))


def assert_scored_live_streamed_and_queued(api):
    for answer in (api.ask(COMPLETIONS, SCORED), api.queue(COMPLETIONS, SCORED), *api.stream(COMPLETIONS, SCORED)[:1]):
        assert (answer["choices"][0]["text"], answer["choices"][0]["logprobs"]) == ("red pear", LOGPROBS)


def test_a_prompt_is_scored_live_streamed_and_queued(site_on_each_database):
    site_on_each_database.worker()
    assert_scored_live_streamed_and_queued(api_of(site_on_each_database))


def test_each_choice_of_each_prompt_begins_with_its_own_prompt(shared):
    request = {"model": "m", "prompt": [[1, 2], [3]], "echo": True, "n": 2, "max_tokens": 1}
    choices = shared.http.post(COMPLETIONS, json=request).json()["choices"]
    assert [(each["text"], each["logprobs"]) for each in choices] == [("1 21", None)] * 2 + [("33", None)] * 2


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, SCORED | {"min_tokens": 1}, "min_tokens"),
        (COMPLETIONS, SCORED | {"prompt": [[1] * 4000] * 2, "logprobs": 20, "n": 16}, "echo"),
        (COMPLETIONS, SCORED | {"prompt": ["1" * 4000] * 2, "logprobs": 20, "n": 16}, "echo"),
        (COMPLETIONS, {"prompt": [1], "echo": True, "response_format": {"type": "json_object"}}, "echo"),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "echo": True}, "echo"),
    ],
)
def test_what_cannot_be_echoed_is_refused_by_name(shared, path, body, param):
    assert shared.http.post(path, json=body | {"model": "m"}).json()["error"]["param"] == param


def test_a_whole_answers_log_probabilities_count_toward_the_gateways_buffer(start):
    site = start(buffer_mb=16)
    backend = site.worker()
    swollen = {"messages": [{"role": "user", "content": "!block", "extra": [[]] * 100_000}]}
    large = SCORED | {"model": "m", "prompt": "a" + " a" * 999, "n": 16}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(site.run, swollen)
        wait_for(lambda: backend.seen)
        try:
            assert site.http.post(COMPLETIONS, json=large).status_code == 429
            assert site.http.post(COMPLETIONS, json=large | {"n": 1}).status_code == 200
        finally:
            backend.release()
    choices = site.http.post(COMPLETIONS, json=large).json()["choices"]
    assert [len(each["logprobs"]["tokens"]) for each in choices] == [1000] * 16


def test_ai_run_says_where_echo_works(shared):
    answer = shared.run({"prompt": "a", "raw": True, "echo": True})
    assert answer.status_code == 400 and "`echo` works only on /v1/completions" in answer.text


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_an_attached_server_scores_the_prompt_itself(site, kind):
    server = kind()
    server.script = [
        {"choices": [{"text": "red pear", "logprobs": LOGPROBS}]},
        {"choices": [{"finish_reason": "length"}]},
    ]
    with attached_worker(site, server):
        assert_scored_live_streamed_and_queued(api_of(site))
    assert {(body["echo"], body["max_tokens"], body["logprobs"]) for body in server.bodies} == {(True, 0, 0)}


def test_a_server_that_would_ignore_echo_is_not_sent_it(site):
    with attached_worker(site, Ollama()):
        assert api_of(site).post(COMPLETIONS, {"prompt": "a", "echo": True}).json()["error"]["param"] == "echo"


def test_an_attached_servers_bytes_reach_the_client_live_streamed_and_queued(site):
    server, halves = Vllm(), [[240, 159], [166, 169]]
    entries = [{"token": "", "logprob": -1.0, "bytes": each} for each in halves]
    content = [each | {"top_logprobs": [{"token": "a", "logprob": -0.5, "bytes": [97]}, each]} for each in entries]
    server.script = [
        {"choices": [{"delta": {"content": "🦩"}, "logprobs": {"content": content}}]},
        {"choices": [{"finish_reason": "stop"}]},
    ]
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 2}
    with attached_worker(site, server):
        api = api_of(site)
        for answer in (api.ask(CHAT, body), api.queue(CHAT, body), api.stream(CHAT, body)[0]):
            assert answer["choices"][0]["logprobs"]["content"] == content


@pytest.mark.parametrize(
    ("ending", "expected"), [({"stop_reason": "."}, "."), ({"matched_stop": "."}, "."), ({"matched_stop": 2}, None)]
)
@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
@in_loop
async def test_an_attached_server_names_the_stop_string(tier, ending, expected):
    server, request = Vllm(), GenerateRequest(text="a", sampling=Sampling(stop=(".",), max_tokens=2))
    server.script = [{"choices": [{"text": "b", "finish_reason": "stop"} | ending]}]
    async with attached(server) as backend:
        (choice,) = Generation.from_deltas([delta async for delta in backend.generate(request, tier, "a")]).choices
    assert choice.stop_sequence == expected

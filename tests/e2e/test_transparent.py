"""A real vLLM, llama.cpp and Ollama give the same greedy answers direct, live through Slackwater, and queued."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.answers import CHAT, COMPLETIONS, EMBEDDINGS, Answer, Api
from tests.support.gguf_files import bert_file, llama_file
from tests.support.greedy_requests import CASES, LLAMA_CPP, OLLAMA, PLAIN_CHAT, VLLM
from tests.support.llama_cpp import LlamaServer
from tests.support.models import EMBEDDING_MODEL, folder_of
from tests.support.ollama import OllamaServer
from tests.support.services import wait_for
from tests.support.serving import Serve
from tests.support.thinking_model import GO_TEMPLATE, REPETITION_PENALTY, thinking_model
from tests.support.vllm import VllmServer

pytestmark = pytest.mark.slow
SERVERS = (VLLM, LLAMA_CPP, OLLAMA)  # A test for vLLM alone shares its server only while vLLM is first.


def generator(kind):
    folder = thinking_model()
    if kind == VLLM:
        parsers = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_v3"
        return VllmServer(*parsers.split(), model=folder)
    weights = llama_file(folder, "thinking-model")
    if kind == LLAMA_CPP:
        return LlamaServer("--repeat-penalty", REPETITION_PENALTY, weights=weights)
    return OllamaServer(weights, f'PARAMETER repeat_penalty {REPETITION_PENALTY}\nTEMPLATE """{GO_TEMPLATE}"""')


def embedder(kind):
    if kind == VLLM:
        return VllmServer("--max-model-len", 256, model=EMBEDDING_MODEL)
    weights = bert_file(folder_of(EMBEDDING_MODEL), "embedding-model")
    return LlamaServer("--embeddings", weights=weights) if kind == LLAMA_CPP else OllamaServer(weights)


@contextmanager
def attached(kind, server, folder):
    with ExitStack() as stack:
        stack.enter_context(server)
        key = ["--attach-key", server.key] if server.key else []
        serve = stack.enter_context(Serve(folder, "--attach", f"m={server.url}", *key))
        serve.start()
        direct = stack.enter_context(Api(server.root, server.key, server.model))
        ours = stack.enter_context(Api(serve.url, serve.key, "m"))
        yield SimpleNamespace(kind=kind, server=server, serve=serve, direct=direct, ours=ours)


@pytest.fixture(scope="module", params=SERVERS)
def site(request, tmp_path_factory):
    with attached(request.param, generator(request.param), tmp_path_factory.mktemp("serve")) as site:
        yield site


@pytest.fixture(scope="module")
def cases(site):
    return [case for case in CASES if site.kind in case.servers]


@pytest.fixture(scope="module")
def expected(site, cases):
    """The server's own answers, by the name of the case."""
    return answers(cases, lambda case: site.direct.stream(case.path, case.body | case.native.get(site.kind, {})))


def answers(cases, events_of):
    """Several at a time, which is quicker."""
    with ThreadPoolExecutor(4) as pool:
        return {case.name: Answer.of(events) for case, events in zip(cases, pool.map(events_of, cases), strict=True)}


def assert_same(found, expected):
    assert {name: (answer, expected[name]) for name, answer in found.items() if answer != expected[name]} == {}
    for name, answer in found.items():
        assert answer.logprobs == pytest.approx(expected[name].logprobs, abs=0.05), name


def test_each_case_takes_effect_on_the_server_itself(cases, expected):
    assert {case.name: expected[case.name] for case in cases if not case.shows(expected[case.name])} == {}


def test_live_answers_are_the_servers_own(site, cases, expected):
    assert_same(answers(cases, lambda case: [site.ours.ask(case.path, case.body)]), expected)


def test_streamed_answers_are_the_servers_own(site, cases, expected):
    assert_same(answers(cases, lambda case: site.ours.stream(case.path, case.body)), expected)


def test_prompt_logprobs_are_the_servers_own(site):
    body = {"prompt": "1, 2, 3,", "max_tokens": 1, "temperature": 0, "prompt_logprobs": 1, "echo": True, "logprobs": 1}
    if site.kind != VLLM:
        assert site.ours.post(COMPLETIONS, body).json()["error"]["param"] == "prompt_logprobs"
        return
    asks = (site.direct.ask, site.ours.ask, site.ours.queue)
    direct, *others = (ask(COMPLETIONS, body)["choices"][0] for ask in asks)
    for choice in others:
        assert [list(each or ()) for each in choice["prompt_logprobs"]] == [
            list(each or ()) for each in direct["prompt_logprobs"]
        ]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(direct["logprobs"]["token_logprobs"], abs=0.01)


@pytest.mark.parametrize("site", [VLLM], indirect=True)
def test_an_item_that_is_preempted_on_vllm_resumes_from_its_tokens_to_the_same_answer(site):
    def continuations():
        return site.server.output.count(f"POST {COMPLETIONS} ")

    def interrupt():
        site.ours.ask(CHAT, body | {"max_tokens": 1})
        time.sleep(0.5)  # Enough for a few tokens, and far less than the item takes.
        return continuations() > before or site.ours.batch(batch)["status"] == "completed"

    # The text lacks the special tokens that follow the end of the answer, so it could not stand for them.
    body = PLAIN_CHAT.body | {"max_tokens": 40, "ignore_eos": True}
    expected, before = Answer.of(site.direct.stream(CHAT, body)), continuations()
    site.serve.steer(slack=0)
    batch = site.ours.submit(CHAT, [body])
    wait_for(interrupt)
    assert Answer.of(site.ours.responses(batch)) == expected and continuations() > before


def test_queued_answers_are_the_servers_own_though_it_is_killed_in_mid_batch(site, cases, expected):
    by_path = {path: [case for case in cases if case.path == path] for path in (CHAT, COMPLETIONS)}
    site.serve.steer(max_queued=4)
    batches = {path: site.ours.submit(path, [case.body for case in some]) for path, some in by_path.items()}
    wait_for(lambda: site.ours.batch(batches[CHAT])["request_counts"]["completed"])
    site.server.stop()
    assert site.ours.batch(batches[CHAT])["status"] == "in_progress"
    if site.kind == VLLM:  # It comes back with the scheduler plug-in, which must change no answer either.
        site.server.plugin = True
    site.server.start()
    for path, some in by_path.items():
        responses = zip(some, site.ours.responses(batches[path]), strict=True)
        assert_same({case.name: Answer.of([response]) for case, response in responses}, expected)


@pytest.mark.parametrize("kind", SERVERS)
def test_embeddings_are_the_servers_own(kind, tmp_path):
    body = {"input": ["A pear.", "The tide turns at noon, and the boats go out."]}
    with attached(kind, embedder(kind), tmp_path) as site:
        direct, *others = (ask(EMBEDDINGS, body) for ask in (site.direct.ask, site.ours.ask, site.ours.queue))
    for answer in others:
        vectors = ([each["embedding"] for each in whole["data"]] for whole in (answer, direct))
        np.testing.assert_allclose(*vectors, atol=1e-4)
        assert answer["usage"]["prompt_tokens"] == direct["usage"]["prompt_tokens"]

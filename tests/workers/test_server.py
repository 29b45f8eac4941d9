import socket
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import GenerateRequest, Sampling, Tier
from slackwater.core.results import Generation
from slackwater.core.settings import Settings
from slackwater.protocol import internal
from slackwater.protocol.internal import GENERATE_PATH, Call, FrameReader, encode_call
from slackwater.store import Store
from slackwater.workers import server
from tests.support.scripted import ScriptedBackend, worker_thread
from tests.support.services import wait_for


@pytest.fixture
def backend():
    return ScriptedBackend(slots=2, context_length=64)


@pytest.fixture
def client(backend, tmp_path):
    settings = Settings(data_dir=tmp_path, max_sync_requests=3)
    with Store.open(settings) as store, worker_thread(settings, store, backend):
        (worker,) = store.workers.live()
        headers = {"authorization": f"Bearer {store.keys.internal_token()}"}
        with httpx.Client(base_url=worker.url, headers=headers, trust_env=False, timeout=30) as client:
            yield client


def body(text, n=1, tier=Tier.SYNC, account="account", **options):
    return encode_call(Call(GenerateRequest(text=text, sampling=Sampling(n=n)), tier, account, **options))


def ask(client, text, **options):
    return FrameReader().feed(client.post(GENERATE_PATH, content=body(text, **options)).raise_for_status().content)


@contextmanager
def blocked(client, backend, **options):
    before = backend.active
    with client.stream("POST", GENERATE_PATH, content=body("first !block", **options)) as response:
        wait_for(lambda: backend.active == before + 1)
        yield response


@pytest.mark.parametrize("stream", [True, False])
def test_a_call_is_answered_with_the_backends_deltas(client, backend, stream):
    generation = Generation.from_deltas(ask(client, "slack water", stream=stream))
    assert (generation.choices[0].text, generation.usage.completion_tokens) == ("slack water", 2)
    assert backend.seen[0][1:] == (Tier.SYNC, "account")


def test_a_delta_is_sent_before_the_answer_is_complete(client, backend):
    with blocked(client, backend) as response:
        assert FrameReader().feed(next(response.iter_raw()))[0].text == "first"


class AttachedScript(ScriptedBackend):
    reachable = True

    async def tokenize(self, request):
        return "{}"


@pytest.mark.parametrize("backend", [AttachedScript()])
def test_an_attached_worker_accepts_before_the_first_token_unless_its_server_is_down(client, backend, monkeypatch):
    monkeypatch.setattr(internal, "KEEP_ALIVE_S", 600)
    with client.stream("POST", GENERATE_PATH, content=body("!block")) as response:
        assert (response.status_code, response.headers[internal.LOAD_HEADER]) == (200, "0")
    backend.reachable = False
    assert client.post(GENERATE_PATH, content=body("a")).status_code == internal.DRAINING


def test_a_refusal_is_the_only_frame_and_a_late_failure_is_the_last(client):
    assert [event.kind for event in ask(client, "fig " * 500)] == [Kind.CONTEXT_LENGTH_EXCEEDED]
    first, last = ask(client, "one !fail")
    assert (first.text, last.kind) == ("one", Kind.INTERNAL)


def test_a_bug_in_the_backend_fails_only_its_request(client, backend):
    backend.reply = lambda prompt: {"known": "fine"}[prompt]
    assert [event.kind for event in ask(client, "unknown")] == [Kind.INTERNAL]
    assert ask(client, "known")[0].text == "fine"


def test_calls_need_the_token_the_path_and_a_readable_body(client, backend):
    assert client.post(GENERATE_PATH, content=body("a"), headers={"authorization": "Bearer no"}).status_code == 401
    assert client.post("/other", content=body("a")).status_code == 404
    assert client.post(GENERATE_PATH, content=b"junk").status_code == 400
    assert backend.seen == []


def test_past_the_free_slots_only_reject_if_busy_is_refused_and_past_the_limit_everyone(client, backend):
    with ExitStack() as held:
        held.enter_context(blocked(client, backend))
        assert not isinstance(ask(client, "a", reject_if_busy=True)[0], Failure)
        assert ask(client, "a", n=2, reject_if_busy=True)[0].kind is Kind.NO_CAPACITY
        held.enter_context(blocked(client, backend))
        assert ask(client, "a", reject_if_busy=True)[0].kind is Kind.NO_CAPACITY
        held.enter_context(blocked(client, backend))
        assert ask(client, "a")[0].kind is Kind.NO_CAPACITY
    wait_for(lambda: backend.active == 0)
    assert ask(client, "a", reject_if_busy=True)[0].text == "a"


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.FLEX])
def test_an_account_that_holds_every_place_keeps_no_other_from_its_share(client, backend, tier):
    with ExitStack() as held:
        for _ in range(3):
            held.enter_context(blocked(client, backend, tier=tier))
        assert ask(client, "a", tier=tier)[0].kind is Kind.NO_CAPACITY
        assert ask(client, "b", tier=tier, account="other", reject_if_busy=True)[0].text == "b"
        held.enter_context(blocked(client, backend, tier=tier, account="other"))
        assert ask(client, "b", tier=tier, account="other")[0].kind is Kind.NO_CAPACITY
        assert ask(client, "c", tier=tier, account="third")[0].text == "c"


def test_a_reader_that_stalls_is_dropped_and_told_why(client, backend, monkeypatch):
    monkeypatch.setattr(internal, "KEEP_ALIVE_S", 0.02)
    monkeypatch.setattr(server, "MAX_STALL_S", 0.1)
    backend.reply = lambda prompt: " ".join(["x" * (1 << 19)] * 60) if prompt == "flood" else prompt
    with client.stream("POST", GENERATE_PATH, content=body("flood", n=2)) as unread:
        wait_for(lambda: backend.most_active and not backend.active)
        assert ask(client, "a", n=2, reject_if_busy=True)[0].text == "a"
        *deltas, last = FrameReader().feed(unread.read())
    assert (last.kind, len(deltas) < 60) == (Kind.CANCELLED, True)


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_that_leaves_frees_its_slot(client, backend, stream):
    with blocked(client, backend, stream=stream):
        assert backend.active == 1
    wait_for(lambda: backend.active == 0)


def test_a_caller_that_leaves_in_mid_body_starts_nothing(client, backend):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST {GENERATE_PATH} HTTP/1.1\r\nauthorization: {client.headers['authorization']}\r\n"
        connection.sendall(f"{head}content-length: 9999\r\n\r\n".encode() + body("half")[:20])
    ask(client, "whole")
    assert backend.prompts == ["whole"]

"""The sync path: capacity, choice of worker, clients that leave, and what it asks of the store."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from slackwater.app.sync import dispatch
from slackwater.core.models import Device, ModelInfo
from slackwater.core.results import Usage
from slackwater.protocol import internal
from slackwater.store import StoreUnavailable
from slackwater.workers import server
from tests.store.support import expire
from tests.support.services import wait_for

NO_CAPACITY = [{"code": 3040, "message": "Capacity temporarily exceeded, please try again."}]


@contextmanager
def held(site, body, path=None):
    """A request on a bare socket, which closes when the block ends."""
    data = json.dumps(body).encode()
    head = f"POST {path or site.ai + '/run/m'} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {site.secret}\r\n"
    with socket.create_connection(("127.0.0.1", site.port), timeout=60) as connection:
        connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        yield connection


def test_sync_gets_429_until_a_worker_is_up_and_after_it_has_gone(site):
    answer = site.run({"prompt": "a", "stream": True})
    assert (answer.status_code, answer.json()["errors"], answer.headers["retry-after"]) == (429, NO_CAPACITY, "1")
    for _ in range(2):
        with ExitStack() as stack:
            site.worker(stack)
            assert site.run({"prompt": "a"}).status_code == 200
    assert site.http.post("/v1/completions", json={"model": "m", "prompt": "a"}).status_code == 429


def test_full_worker_refuses_sync_requests_but_never_a_submit(start):
    site = start(max_sync_requests=1)
    backend = site.worker()
    with held(site, {"prompt": "!block"}):
        wait_for(lambda: backend.active)
        refusal = site.run({"prompt": "a"}).json()
        assert (refusal["errors"], "queueRequest=true" in refusal["messages"][0]) == (NO_CAPACITY, True)
        site.submit("a")


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"rejectIfBusy": True}])
def test_more_prompts_than_a_replica_takes_run_in_turns(start, options):
    site = start(max_sync_requests=3)
    backend = site.worker(slots=2, token_s=0.02)
    prompts = [f"prompt{number}" for number in range(12)]
    answer = site.http.post("/v1/completions", json={"model": "m", "prompt": prompts, "n": 3, **options})
    texts = [""] * 36
    for event in re.findall(r"\{.*\}", answer.raise_for_status().text):
        for choice in json.loads(event)["choices"]:
            texts[choice["index"]] += choice["text"]
    assert texts == [prompt for prompt in prompts for _ in range(3)]
    assert (sorted(backend.prompts), backend.most_active <= 3) == (sorted(prompts), True)


def test_several_prompts_get_429_when_there_is_room_for_none_but_another_account_is_answered(start):
    site = start(max_sync_requests=1)
    backend, body = site.worker(), {"model": "m", "prompt": ["a", "b", "c"]}
    with held(site, {"prompt": "!block", "stream": True}):
        wait_for(lambda: backend.active)
        assert site.http.post("/v1/completions", json=body).status_code == 429
        assert site.new_key("bob")[0].post("/v1/completions", json=body).status_code == 200


@pytest.mark.parametrize("prompt", ["flood", ["flood", "flood"]], ids=["one prompt", "several prompts"])
def test_a_client_that_never_reads_is_dropped_and_pays_for_what_it_was_sent(site, monkeypatch, prompt):
    monkeypatch.setattr(internal, "KEEP_ALIVE_S", 0.02)
    monkeypatch.setattr(server, "MAX_STALL_S", 0.2)
    backend = site.worker(reply=lambda _: " " + "x" * (1 << 17))
    body = {"model": "m", "prompt": prompt, "stream": True, "ignore_eos": True, "max_tokens": 500}
    with site.http.stream("POST", "/v1/completions", json=body) as unread:
        wait_for(lambda: not backend.active)
        assert b"it was not being read" in unread.read()[-300:]
    (total,) = wait_for(lambda: site.store.usage.totals(site.key.account))
    assert 0 < total.usage.completion_tokens < 500


def test_reject_if_busy_refuses_only_those_who_ask(site):
    backend = site.worker(slots=1)
    chat = {"model": "m", "messages": [{"role": "user", "content": "a"}]}
    with held(site, {"prompt": "!block"}):
        wait_for(lambda: backend.active)
        for answer in (
            site.run({"prompt": "a"}, "?rejectIfBusy=true"),
            site.run({"prompt": "a", "rejectIfBusy": True}),
            site.run({"prompt": "a", "options": {"rejectIfBusy": True}}),
            site.http.post("/v1/chat/completions", json={**chat, "options": {"rejectIfBusy": True}}),
            site.http.post("/v1/chat/completions?rejectIfBusy=true", json=chat),
        ):
            assert answer.status_code == 429
        assert site.run({"prompt": "a"}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "calls"),
    [
        (None, {"prompt": "!block"}, 1),
        (None, {"prompt": "!block", "stream": True}, 1),
        (None, {"prompt": "a !block", "stream": True}, 1),
        ("/v1/completions", {"model": "m", "prompt": ["a !block", "!block"]}, 2),
    ],
    ids=["plain", "before the first token", "mid-stream", "several prompts"],
)
def test_client_that_leaves_frees_its_slot(shared, path, body, calls):
    with held(shared, {**body, "max_tokens": 4000}, path) as connection:
        wait_for(lambda: shared.backend.active == calls)
        if body["prompt"] == "a !block":
            assert connection.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: shared.backend.active == 0)


def test_request_goes_to_the_worker_with_the_least_in_flight(site):
    backends = [site.worker(name="one"), site.worker(name="two")]
    site.http.get("/health/ready?model=m").raise_for_status()
    with held(site, {"prompt": "!block"}):
        wait_for(lambda: any(backend.active for backend in backends))
        for _ in range(3):
            site.run({"prompt": "a"}).raise_for_status()
        assert sorted(backend.prompts for backend in backends) == [["!block"], ["a"] * 3]


def replicas(site, count, **options):
    backends = [site.worker(name=f"replica {number}", **options) for number in range(count)]
    site.http.get("/health/ready?model=m").raise_for_status()
    return backends


def in_session(name, prompt, **more):
    return {"prompt": prompt, "options": {"headers": {"X-Session-Affinity": name}}, **more}


def test_a_session_reaches_one_replica_through_every_gateway_route_and_spelling(site):
    backends, other = replicas(site, 3), site.another_gateway()
    for number in range(20):
        header = {"x-session-affinity": str(number)}
        site.run({"prompt": f"{number} header"}, headers=header).raise_for_status()
        other.post(f"{site.ai}/run/m", json=in_session(str(number), f"{number} body")).raise_for_status()
        other.post("/v1/completions", json={"model": "m", "prompt": f"{number} v1"}, headers=header).raise_for_status()
    sessions = [{prompt.split()[0] for prompt in backend.prompts} for backend in backends]
    assert (sum(map(len, sessions)), sum(map(bool, sessions)) > 1) == (20, True)


def test_a_session_spills_over_when_another_gateway_has_filled_its_replica(site):
    backends, other = replicas(site, 2, slots=1), site.another_gateway()
    with held(site, in_session("s", "!block")):
        wait_for(lambda: any(backend.active for backend in backends))
        for prompt in ("learns the load", "spills"):
            other.post(f"{site.ai}/run/m", json=in_session("s", prompt)).raise_for_status()
    assert sorted(backend.prompts for backend in backends) == [["!block", "learns the load"], ["spills"]]


@pytest.mark.parametrize(("stream", "prompt"), [(True, "!block b"), (False, "a !block b")])
def test_a_request_whose_worker_dies_before_anything_was_sent_is_answered_by_another(site, stream, prompt):
    backends = replicas(site, 2)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(site.run, {"prompt": prompt, "stream": stream})
        dying = wait_for(lambda: next((backend for backend in backends if backend.active), None))
        dying.kill()
        backends[1 - backends.index(dying)].release()
        assert (answer.result().status_code, answer.result().text.count('"finish_reason":"stop"')) == (200, 1)
    assert [backend.prompts for backend in backends] == [[prompt], [prompt]]


def test_a_request_that_kills_engines_takes_down_no_more_than_two(site):
    backends = replicas(site, 3)
    assert site.run({"prompt": "!die"}).status_code == 500
    assert sorted(len(backend.seen) for backend in backends) == [0, 1, 1]


def test_a_frozen_worker_is_passed_over_but_a_slow_answer_is_waited_for(start, monkeypatch):
    monkeypatch.setattr(dispatch, "READ_TIMEOUT_S", 1.0)
    monkeypatch.setattr(internal, "KEEP_ALIVE_S", 0.05)
    site = start()
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = f"http://127.0.0.1:{frozen.getsockname()[1]}"
        site.store.workers.register("frozen", ModelInfo("m", 8192), url, Device("cpu"), 600)
        assert site.run({"prompt": "a"}).status_code == 429
        site.worker(token_s=2.0)
        assert site.run({"prompt": "a"}).json()["result"]["response"] == "a"


def test_a_worker_that_lost_only_its_lease_still_answers_and_one_of_another_model_never_does(site):
    backend = site.worker()
    (worker,) = site.store.workers.live()
    backend.healthy = False
    wait_for(lambda: expire(site.store, worker) or not site.store.workers.live())
    assert site.run({"prompt": "a"}).status_code == 200
    site.store.workers.register("had the port before", ModelInfo("other", 64), worker.url, Device("cpu"), 600)
    assert site.run({"prompt": "a"}, model="other").status_code == 429


def test_a_draining_worker_gives_items_back_at_once_and_leaves_when_its_stream_ends(site):
    leaving = site.worker(name="leaving", drain_s=600)
    (worker,) = site.store.workers.live()
    request_id = site.submit("!block item")
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(site.run, {"prompt": "a !block end", "stream": True})
        wait_for(lambda: leaving.active == 2)
        site.store.workers.drain([worker.id])
        wait_for(lambda: leaving.active == 1)
        assert site.http.get("/health/ready?model=m").status_code == 503
        site.worker(name="staying", reply=lambda _: "elsewhere")
        assert site.finished(request_id)["responses"][0]["result"]["response"] == "elsewhere"
        assert site.run({"prompt": "a"}).json()["result"]["response"] == "elsewhere"
        assert not leaving.outcome.done()
        leaving.release()
        assert '" end"' in stream.result().text
    assert leaving.outcome.result(60) is None
    assert worker.id not in [each.id for each in site.store.workers.known()]


def test_killed_worker_that_is_still_registered_is_not_ready_and_is_passed_over(site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        site.store.workers.register("0", ModelInfo("m", 8192), url, Device("cpu"), 600)
        assert site.http.get("/health/ready?model=m").status_code == 503
        assert site.run({"prompt": "a"}).status_code == 429
        site.worker()
        assert site.run({"prompt": "a"}).status_code == 200


def test_worker_that_stops_in_mid_answer_gives_an_error(site):
    with ThreadPoolExecutor(1) as pool:
        with ExitStack() as stack:
            backend = site.worker(stack)
            answer = pool.submit(site.run, {"prompt": "a !block"})
            wait_for(lambda: backend.active)
        assert (answer.result().status_code, answer.result().json()["errors"][0]["code"]) == (500, 5001)


def test_warm_sync_requests_outlast_the_store_and_their_usage_is_counted_later(site, monkeypatch):
    backend = site.worker()
    site.run({"prompt": "a b"}).raise_for_status()
    flushes = []

    def down(*_):
        raise StoreUnavailable

    with monkeypatch.context() as patch:
        add = site.store.usage.add
        patch.setattr(site.store.usage, "add", lambda records: (flushes.append(records), add(records)))
        patch.setattr(site.store.database, "read", down)
        patch.setattr(site.store.database, "write", down)
        assert site.run({"prompt": "a b c", "stream": True}, model=site.alias).status_code == 200
        assert site.run({"prompt": "a"}, "?queueRequest=true").status_code == 503
        wait_for(lambda: flushes)

    def counted():
        return [
            (each.model, each.tier, each.requests, each.usage) for each in site.store.usage.totals(site.key.account)
        ]

    wait_for(lambda: counted() == [("m", "sync", 2, Usage(5, 0, 5))])
    assert {account for _, _, account in backend.seen} == {site.key.account}

"""The sync path: capacity, choice of worker, clients that leave, and what it asks of the store."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from slackwater.core.models import Device, ModelInfo
from slackwater.core.results import Usage
from slackwater.store import StoreUnavailable
from tests.services import wait_for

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
        assert site.run({"prompt": "a"}).json()["errors"] == NO_CAPACITY
        site.submit("a")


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

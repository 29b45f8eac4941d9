"""The byte budget: its shares, and what clients see of it on real sockets."""

import asyncio
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slackwater.app import bodies, budget
from slackwater.app.budget import SMALL_BYTES, ByteBudget, Reservation
from slackwater.app.connection import MIN_PROGRESS_BYTES
from slackwater.core.errors import RequestError
from slackwater.protocol.common.limits import MB
from tests.support.services import wait_for

QUEUE = "?queueRequest=true"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


def begin(site, path, length, secret=None, more=""):
    """A request whose body is not sent. The gateway answers `CONTINUE` once it has made room for the body."""
    client = site.stack.enter_context(socket.create_connection(("127.0.0.1", site.port), timeout=30))
    headers = f"authorization: Bearer {secret or site.secret}\r\ncontent-length: {length}\r\nexpect: 100-continue\r\n"
    client.sendall(f"POST {path} HTTP/1.1\r\n{headers}{more}\r\n".encode())
    return client


def has_answer(client):
    client.setblocking(False)
    try:
        return bool(client.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
    finally:
        client.settimeout(30)


def test_random_requests_all_run_within_the_budget_and_leave_room_for_a_newcomer():
    async def run():
        shared, chance, most = ByteBudget(320 * MB), random.Random(1), 0

        async def request():
            nonlocal most
            room = Reservation(shared, chance.choice("abcdef"))
            try:
                await room.wait_for(int(2 ** chance.uniform(10, 29)), bulk=chance.random() < 0.5)
                most = max(most, shared.used)
                await (newcomer := Reservation(shared, "new")).wait_for(SMALL_BYTES, max_waiting=0)
                newcomer.release()
                for _ in range(chance.randrange(20)):
                    await asyncio.sleep(0)
            finally:
                room.release()

        tasks = [asyncio.create_task(request()) for _ in range(600)]
        for task in tasks[::7]:
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait_for(asyncio.gather(*(task for task in tasks if task not in tasks[::7])), 30)
        assert 200 * MB < most <= 320 * MB
        assert shared.used == 0

    asyncio.run(run())


def test_one_account_gets_a_third_and_leaves_room_for_anothers_largest_submit():
    async def run():
        shared = ByteBudget(320 * MB)
        with pytest.raises(RequestError, match="--buffer-mb"):
            for _ in range(320):
                await Reservation(shared, "a").wait_for(MB, bulk=True, max_waiting=0)
        assert shared.used == 106 * MB
        await Reservation(shared, "b").wait_for(128 * MB, bulk=True, max_waiting=0)
        await (live := Reservation(shared, "a")).wait_for(16 * MB, max_waiting=0)
        await Reservation(shared, "a").wait_for(MB, max_waiting=0)
        with pytest.raises(RequestError):
            live.resize(60 * MB)
        assert live.size == 16 * MB

    asyncio.run(run())


def test_stalled_submits_hold_up_only_their_own_accounts_submits(site, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_WAITING", 2)
    site.worker()
    path, bob = f"{site.ai}/run/m{QUEUE}", site.store.keys.create("bob")[1]
    first = begin(site, path, 60 * MB)
    assert first.recv(100) == CONTINUE
    others = [begin(site, path, 60 * MB) for _ in range(3)]
    (refused,) = wait_for(lambda: [each for each in others if has_answer(each)])
    assert refused.recv(1000).startswith(b"HTTP/1.1 429")
    others.remove(refused)

    assert site.run({"prompt": "a", "padding": "a" * MB}).status_code == 200
    assert site.finished(site.submit("a"))["responses"][0]["success"]
    assert begin(site, path, 60 * MB, bob).recv(100) == CONTINUE
    assert not any(map(has_answer, others))
    first.close()
    (admitted,) = wait_for(lambda: [each for each in others if has_answer(each)])
    assert admitted.recv(100) == CONTINUE


def test_body_that_stalls_gets_408_and_one_that_is_slow_does_not(start):
    site = start(client_timeout_s=1.0)
    form = "content-type: multipart/form-data; boundary=b\r\n"
    paths = (f"{site.ai}/run/m", "/v1/chat/completions", "/v1/files")
    stalled = [begin(site, path, MB, more=form) for path in paths]
    body = json.dumps({"prompt": "a" * 12 * MIN_PROGRESS_BYTES}).encode()

    def slowly():
        for at in range(0, len(body), MIN_PROGRESS_BYTES):
            time.sleep(0.1)
            yield body[at : at + MIN_PROGRESS_BYTES]

    assert site.http.post(f"{site.ai}/run/m{QUEUE}", content=slowly()).status_code == 202
    for client in stalled:
        answer = client.makefile("rb").read()
        assert answer.startswith(CONTINUE + b"HTTP/1.1 408")
        assert b"less than 64 KB of it came in 1 s" in answer


def test_live_request_is_charged_for_what_its_body_becomes(start):
    site = start(buffer_mb=16)
    backend = site.worker()
    swollen = {"messages": [{"role": "user", "content": "!block", "extra": [[]] * 100_000}]}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(site.run, swollen)
        wait_for(lambda: backend.seen)
        try:
            assert site.run(swollen, "?rejectIfBusy=true", timeout=10).status_code == 429
        finally:
            backend.release()
        assert first.result().status_code == 200
    assert site.run(swollen).status_code == 200


def test_parsed_size_counts_each_use_of_a_shared_value_and_stops_at_the_limit():
    assert budget.memory_of([{"schema": "a" * MB}] * 10, 100 * MB) == pytest.approx(10 * MB, rel=0.01)
    assert budget.memory_of([["a" * MB]] * 1000, 5 * MB) < 7 * MB


def test_rate_limited_key_is_refused_before_its_body_is_read(site):
    site.worker()
    secret = site.store.keys.create("carol", requests_per_minute=1)[1]
    body, client = {"model": "m", "prompt": "a"}, site.client(secret)
    assert client.post("/v1/completions", json=body).status_code == 200

    def refused_unread():
        assert client.post("/v1/completions", json=body).status_code == 429
        return begin(site, "/v1/completions", MB, secret).recv(1000).startswith(b"HTTP/1.1 429")

    wait_for(refused_unread)
    assert client.post(f"{site.ai}/run/m{QUEUE}", json={"prompt": "a" * MB}).status_code == 202


def test_unknown_keys_share_their_reads_of_the_store(site, monkeypatch):
    by_digest, reads, go_on = site.store.keys.by_digest, [], threading.Event()
    monkeypatch.setattr(site.store.keys, "by_digest", lambda: (reads.append(1), go_on.wait(30), by_digest())[2])
    strangers = [begin(site, "/v1/completions", MB, f"wrong-{number}") for number in range(50)]
    assert site.submit("a")
    go_on.set()
    assert all(each.recv(1000).startswith(b"HTTP/1.1 401") for each in strangers)
    assert 0 < len(reads) < 10


def test_one_accounts_blocked_calls_leave_another_its_threads(site, monkeypatch):
    batches, go_on, blocked = site.store.batches, threading.Event(), []
    get = batches.get

    def slow_for_alice(account, batch_id):
        if account == site.key.account:
            blocked.append(batch_id)
            go_on.wait(60)
        return get(account, batch_id)

    monkeypatch.setattr(batches, "get", slow_for_alice)
    bob = site.client(site.store.keys.create("bob")[1])
    for _ in range(50):
        begin(site, f"{site.ai}/run/m", 18).sendall(b'{"request_id":"x"}')
    try:
        wait_for(lambda: len(blocked) >= 4)
        job = bob.post(f"{site.ai}/run/m{QUEUE}", json={"prompt": "a"}, timeout=20).json()["result"]
        assert bob.post(f"{site.ai}/run/m", json={"request_id": job["request_id"]}, timeout=20).status_code == 200
        assert len(blocked) == 4
    finally:
        go_on.set()


def test_too_many_values_get_413_on_every_route_and_fail_a_file(start):
    site = start(max_json_values=100)
    body = {"model": "m", "messages": [{"role": "user", "content": "a"}] * 21}
    for path in (f"{site.ai}/run/m", "/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/v1/batches"):
        answer = site.http.post(path, json=body)
        assert (answer.status_code, "100 JSON values" in answer.text) == (413, True)
    client = site.openai()
    file = client.files.create(file=json.dumps({"custom_id": "a", "body": body}).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    assert "100 JSON values" in wait_for(lambda: client.batches.retrieve(batch.id).errors).data[0].message


def test_submit_whose_client_left_while_it_waited_for_a_thread_is_dropped(site, monkeypatch):
    submit, go_on, storing = site.store.ingest.submit, threading.Event(), []

    def slow_submit(*arguments, **named):
        storing.append(1)
        go_on.wait(60)
        return submit(*arguments, **named)

    monkeypatch.setattr(site.store.ingest, "submit", slow_submit)
    body = json.dumps({"prompt": "a" * SMALL_BYTES}).encode()
    first, second, gone, last = (begin(site, f"{site.ai}/run/m{QUEUE}", len(body)) for _ in range(4))
    assert all(each.recv(100) == CONTINUE for each in (first, second, gone, last))
    first.sendall(body)
    second.sendall(body)
    wait_for(lambda: len(storing) == 2)
    gone.sendall(body)
    gone.shutdown(socket.SHUT_WR)
    try:
        assert gone.recv(100) == b""
    finally:
        go_on.set()
    last.sendall(body)
    assert all(each.recv(1000).startswith(b"HTTP/1.1 202") for each in (first, second, last))
    assert len(site.batches()) == 3

"""What a live request is billed when its client leaves, and when prices change."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from slackwater.app import gateway
from slackwater.app.main import create_app
from slackwater.core.results import Usage
from slackwater.protocol import internal
from slackwater.workers import server
from tests.app.sync.test_dispatch import held
from tests.support.services import wait_for
from tests.support.sites import serving

LONG_WORDS = "a" * 400 + " " + "b" * 400
"""Two tokens, which an estimate takes for 200."""


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(gateway, "_USAGE_EVERY_S", 0.02)


def totals(site):
    return [(each.tier.value, each.requests, each.usage) for each in site.store.usage.totals(site.key.account)]


def leave(site, backend, blocked=1, **body):
    """Leave once `blocked` prompts have reached `!block`."""
    calls = len(backend.seen) + (len(body["prompt"]) if isinstance(body["prompt"], list) else 1)
    others = backend.active
    with held(site, {"model": "m", "max_tokens": 100, **body}, "/v1/completions"):
        wait_for(lambda: len(backend.seen) == calls and backend.active == backend.blocked == others + blocked)
    wait_for(lambda: backend.active == others)


@pytest.mark.parametrize(
    ("body", "blocked", "expected"),
    [
        ({}, 1, ("sync", 1, Usage(3, 0, 2))),
        ({"stream": True, "n": 2}, 1, ("sync", 1, Usage(3, 0, 4))),
        ({"service_tier": "flex"}, 1, ("flex", 1, Usage(3, 0, 2))),
        ({"prompt": ["done", "a b !block", "!block"]}, 2, ("sync", 2, Usage(4, 0, 3))),
    ],
    ids=["plain", "a stream of two choices", "flex", "prompts that are done, running and not begun"],
)
def test_an_abandoned_request_is_billed_once_for_the_tokens_that_ran(site, body, blocked, expected):
    backend = site.worker()
    leave(site, backend, prompt="!block")
    leave(site, backend, blocked, **{"prompt": f"{LONG_WORDS} !block", **body})
    assert wait_for(lambda: totals(site)) == [expected]


@pytest.mark.parametrize("stream", [True, False])
def test_prompts_that_ran_are_billed_when_another_fails_and_the_one_that_failed_is_not(start, stream):
    site = start(max_sync_requests=3)
    backend = site.worker(slots=2, token_s=0.01)

    def complete(prompt):
        return site.http.post("/v1/completions", json={"model": "m", "stream": stream, "prompt": prompt}).text

    assert "The script failed" in complete("a b !fail")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(complete, ["a"] * 12 + ["a !block !fail"])
        try:
            wait_for(lambda: len(backend.seen) == 14 and backend.active == backend.blocked == 1)
        finally:
            backend.release()
    assert "The script failed" in answer.result()
    assert wait_for(lambda: totals(site)) == [("sync", 12, Usage(12, 0, 12))]


def test_the_rate_limit_is_charged_what_ran_and_not_the_estimate(start):
    site = start(tokens_per_minute=50)
    backend = site.worker(reply=lambda prompt: "x " * 99 + "!block" if prompt == "long" else prompt)
    leave(site, backend, prompt=f"{LONG_WORDS} !block")
    wait_for(lambda: totals(site))
    leave(site, backend, prompt="long")
    wait_for(lambda: totals(site)[0][1] == 2)
    assert site.run({"prompt": "a"}).status_code == 429


def test_a_stream_that_the_worker_finished_unread_is_billed_whole(site):
    backend = site.worker(reply=lambda _: " " + "x" * (1 << 20))
    with held(site, {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 3}):
        wait_for(lambda: backend.seen and not backend.active)
    assert wait_for(lambda: totals(site)) == [("sync", 1, Usage(1, 0, 3))]


def test_a_stream_from_a_worker_that_takes_no_abort_is_stopped_and_estimated(site, monkeypatch):
    class Release73b6fa9:
        def __getattr__(self, name):
            return "x-unknown" if name == "CALL_ID_HEADER" else getattr(internal, name)

    monkeypatch.setattr(server, "internal", Release73b6fa9())
    backend = site.worker()
    with held(site, {"prompt": f"{LONG_WORDS} !block", "stream": True}) as connection:
        received = b""
        while b"bbb" not in received:
            received += connection.recv(1 << 16)
    wait_for(lambda: not backend.active)
    assert wait_for(lambda: totals(site)) == [("sync", 1, Usage(202, 0, 2))]


def test_requests_in_one_flush_are_each_billed_at_the_prices_in_force_when_they_ended(site, monkeypatch):
    monkeypatch.setattr(gateway, "_USAGE_EVERY_S", 600)  # The gateway below flushes only as it stops.
    backend = site.worker()
    with ExitStack() as stack:
        site.port = stack.enter_context(serving(create_app(site.settings, site.store)))
        http, admin = (site.client(each, f"http://127.0.0.1:{site.port}") for each in (site.secret, site.admin_key))

        def price(dollars_per_token):
            prices = dict.fromkeys(("input", "cached_input", "output"), dollars_per_token * 1e6)
            admin.put("/admin/models/m/prices", json=prices).raise_for_status()

        def run():
            http.post(f"{site.ai}/run/m", json={"prompt": "a"}).raise_for_status()

        run()  # 2 tokens, with no price
        price(0.0001)
        run()  # 2 tokens
        with held(site, {"prompt": "a !block"}) as connection:  # 4 tokens
            wait_for(lambda: backend.blocked)
            price(0.001)
            leave(site, backend, prompt="a !block")  # 3 tokens
            backend.release()
            assert connection.recv(12) == b"HTTP/1.1 200"
        price(0.01)
    (line,) = site.store.usage.report([])
    assert (line.requests, line.unpriced_requests, line.cost) == (4, 1, pytest.approx(2 * 0.0001 + 7 * 0.001))

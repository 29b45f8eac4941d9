"""Requests that an attached server fails on, or that bring it down, beside requests that do neither."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached import admission, retries
from tests.workers.backends.attached.doubles import Vllm, attached
from tests.workers.backends.attached.test_backend import ask, counted, counting, in_loop, until

TOKEN = b'data: {"choices": [{"delta": {"content": " x"}}]}\n\n'


class Faulty(Vllm):
    """The prompt picks a misbehaviour. A crash breaks every connection, and then all of `down_for` more."""

    def __init__(self, down_for=0):
        super().__init__()
        self.down_for, self.crashes, self.refusals_left = down_for, 0, 0
        self.open, self.everything = set(), None

    def crash(self):
        self.crashes, self.refusals_left = self.crashes + 1, self.down_for
        for transport in self.open:
            transport.abort()

    async def answer(self, request):
        body = await request.json() if request.body_exists else None
        if body is None:
            return await super().answer(request)
        if self.refusals_left:
            self.refusals_left -= 1
            return web.Response(status=502)
        self.open.add(transport := request.transport)
        try:
            prompt = self.everything or body.get("messages", [{}])[0].get("content")
            return await self._misbehave(request, prompt) or await super().answer(request)
        finally:
            self.open.discard(transport)

    async def _misbehave(self, request, prompt):
        if prompt in ("500", "error body"):
            return web.json_response({"error": {"message": "no"}}, status=500 if prompt == "500" else 200)
        if prompt not in ("half", "comments", "empty events", "crash"):
            return None
        await (response := web.StreamResponse()).prepare(request)
        while prompt in ("comments", "empty events"):
            await response.write(b": ping\n\n" if prompt == "comments" else b'data: {"choices": [{"delta": {}}]}\n\n')
            await asyncio.sleep(0.02)
        await response.write(TOKEN)
        if prompt == "crash":
            self.crash()
        return response


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(admission, "_BACK_OFF_S", 0.01)
    monkeypatch.setattr(retries, "_RECOVERY_POLL_S", 0.01)
    monkeypatch.setattr(retries, "_MAX_REFUSED_WAIT_S", 0.001)


def saying(prompt):
    return counting(9, messages=[{"role": "user", "content": prompt}])


async def outcomes(tasks):
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return [each.failure.kind if isinstance(each, RequestError) else each.choices[0].text for each in results]


@pytest.mark.parametrize("prompt", ["half", "error body", "500"])
@pytest.mark.parametrize("good_items", [0, 4])
@in_loop
async def test_bad_items_fail_alone_with_or_without_others_to_compare_with(prompt, good_items):
    async with attached(Faulty(), slots=8) as backend:
        bad = [ask(backend, saying(prompt)) for _ in range(10)]
        good = [ask(backend, counting(40), account="bob") for _ in range(good_items)]
        assert await outcomes(bad + good) == [Kind.INTERNAL] * 10 + [counted(40)] * good_items
        assert not backend.status().refusing


@pytest.mark.parametrize("prompt", ["comments", "empty events"])
@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
@in_loop
async def test_a_stream_that_carries_no_answer_is_given_up(prompt, tier):
    async with attached(Faulty(), hang_s=0.1) as backend:
        with pytest.raises(RequestError, match=r"silent for|went down"):
            await ask(backend, saying(prompt), tier)


@in_loop
async def test_an_account_whose_items_hang_leaves_room_for_another():
    async with attached(Faulty(), slots=4, hang_s=0.2) as backend:
        hanging = [ask(backend, saying("comments")) for _ in range(80)]
        await until(lambda: backend.status().failing_sequences == 80)
        assert await outcomes([ask(backend, counting(3), account="bob") for _ in range(20)]) == [counted(3)] * 20
        assert sum(task.cancel() for task in hanging) > 70


@pytest.mark.parametrize("down_for", [0, 8], ids=["back for the next request", "down for a while"])
@in_loop
async def test_an_item_that_crashes_the_server_fails_and_its_bystanders_do_not(down_for):
    async with attached(server := Faulty(down_for)) as backend:
        server.token_s = 0.005
        bystanders = [ask(backend, counting(60, schema={})) for _ in range(3)]  # A schema makes them start again.
        await until(lambda: len(server.running) == 3)
        assert await outcomes([ask(backend, saying("crash")), *bystanders]) == [Kind.INTERNAL, *[counted(60)] * 3]
    assert 3 <= server.crashes <= 8


@pytest.mark.parametrize("items", [1, 3])
@in_loop
async def test_restarts_cost_no_item(items):
    async with attached(server := Faulty(down_for=8)) as backend:
        server.moving.clear()
        tasks = [ask(backend, counting(3)) for _ in range(items)]
        for _ in range(4):
            await until(lambda: server.running)
            server.crash()
            await until(lambda: not server.running)
        server.moving.set()
        assert await outcomes(tasks) == [counted(3)] * items


@in_loop
async def test_a_server_that_keeps_going_down_even_when_idle_costs_no_item(monkeypatch):
    stays_up, checks = retries.Retries._stays_up, []

    def crash_meanwhile(self, seconds):
        server.crash()
        checks.append(seconds)
        return stays_up(self, seconds)

    monkeypatch.setattr(retries.Retries, "_stays_up", crash_meanwhile)
    async with attached(server := Faulty(down_for=2)) as backend:
        server.moving.clear()
        task = ask(backend, counting(3))
        while len(checks) < 2 and not task.done():
            await until(lambda: server.running or task.done())
            server.crash()
            await until(lambda: not server.running)
        server.moving.set()
        assert await outcomes([task]) == [counted(3)]


@in_loop
async def test_live_requests_that_crash_the_server_fail_no_item():
    async with attached(server := Faulty()) as backend:
        server.moving.clear()
        task = ask(backend, counting(3))
        backend._admission._preempt = lambda *_, **__: None  # As if the item were piggybacked.
        for _ in range(4):
            await until(lambda: server.running)
            assert await outcomes([ask(backend, saying("crash"), Tier.SYNC)]) == [Kind.ENGINE_DIED]
            await until(lambda: not server.running or task.done())
        server.moving.set()
        assert await outcomes([task]) == [counted(3)]


@in_loop
async def test_a_server_that_gives_everyone_an_error_body_is_down():
    async with attached(server := Faulty()) as backend:
        server.everything = "error body"
        task = ask(backend, counting(3))
        await until(lambda: backend._admission.outages > 5 or task.done())
        server.everything = None
        assert await outcomes([task]) == [counted(3)]


@pytest.mark.parametrize("status", [429, 503])
@in_loop
async def test_items_that_alone_are_always_refused_fail_and_stop_no_other(status, monkeypatch):
    async with attached(server := Vllm()) as backend:
        server.status = lambda body: status if body["max_tokens"] == 13 else 200
        refused = [ask(backend, counting(13)) for _ in range(3)]
        await until(lambda: backend.status().failing_sequences == 3)
        monkeypatch.setattr(admission, "_BACK_OFF_S", 3600)
        good = [ask(backend, counting(3), account="bob") for _ in range(8)]
        assert await outcomes(refused + good) == [Kind.INTERNAL] * 3 + [counted(3)] * 8


@pytest.mark.parametrize("takes_others", [False, True], ids=["refuses probes too", "takes others at a later try"])
@in_loop
async def test_a_busy_server_costs_no_item_however_often_it_refuses_one(takes_others):
    tries = Counter()

    def status(body):
        tries[tokens := body["max_tokens"]] += 1
        return 429 if tries[tokens] <= {13: 20, 3: 1, 1: 0 if takes_others else 1000}[tokens] else 200

    async with attached(server := Vllm()) as backend:
        server.status = status
        if takes_others:
            assert await outcomes([ask(backend, counting(3))]) == [counted(3)]
        assert await outcomes([ask(backend, counting(13))]) == [counted(13)]


def scripted(choice=None, **usage):
    return [{"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"} | (choice or {})], "usage": usage}]


def with_logprob(value):
    return scripted({"logprobs": {"content": [{"token": "a", "logprob": value}]}})


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
@in_loop
async def test_an_odd_answer_is_made_readable_or_fails(tier):
    unreadable = [with_logprob(value) for value in (float("nan"), "-1", 10**400, [])]
    unreadable += [scripted(prompt_tokens=count) for count in (2**64 - 1, -1, "5", 1.5, True, [1])]
    unreadable += [scripted(completion_tokens=-1), scripted({"delta": {"content": 5}})]
    unreadable += [scripted({"delta": {"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}})]
    async with attached(server := Vllm()) as backend:
        server.token_s = 0
        for server.script in unreadable:
            assert await outcomes([ask(backend, counting(1), tier)]) == [Kind.INTERNAL], json.dumps(server.script)
        server.script = with_logprob(None)
        assert (await ask(backend, counting(1), tier)).choices[0].logprobs[0].logprob == -9999
        server.script = scripted(prompt_tokens=2.0, prompt_tokens_details={"cached_tokens": 3})
        usage = (await ask(backend, counting(1), tier)).usage
        assert json.dumps([usage.prompt_tokens, usage.cached_tokens]) == "[2, 2]"

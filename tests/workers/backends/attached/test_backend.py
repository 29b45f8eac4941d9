import asyncio
import functools
import json
import re

import pytest

from slackwater.core.errors import Kind, RequestError
from slackwater.core.models import Controls
from slackwater.core.requests import EncodeRequest, Forwarded, GenerateRequest, Image, Sampling, Tier, Tool, Tools
from slackwater.core.results import Usage, collect_output
from slackwater.workers.backends.attached import admission, extra_fields
from tests.support.images import image_file, image_part
from tests.workers.backends.attached.doubles import Embedder, Ollama, Sglang, Vllm, attached

HI = [{"role": "user", "content": "Count now"}]


def in_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr(admission, "_BACK_OFF_S", 0.02)


def counting(tokens, n=1, **fields):
    return GenerateRequest(**({"messages": HI} | fields), sampling=Sampling(max_tokens=tokens, n=n))


def ask(backend, request, tier=Tier.BATCH, account="alice"):
    async def answer():
        return collect_output([delta async for delta in backend.generate(request, tier, account)])

    return asyncio.create_task(answer())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def counted(tokens):
    return "".join(f" {number}" for number in range(1, tokens + 1))


@pytest.mark.parametrize("make", [Vllm, Sglang, lambda: Sglang(schedule_low_priority_values_first=True)])
@in_loop
async def test_queued_work_ranks_below_live_and_direct_and_each_account_has_a_salt(make):
    async with attached(server := make()) as backend:
        await ask(backend, counting(1), Tier.SYNC)
        await ask(backend, counting(1), Tier.BATCH, "bob")
    live, queued = server.bodies
    assert server.outranks(live, queued) and server.outranks({}, queued)
    assert live["cache_salt"] != queued["cache_salt"] and re.fullmatch("[0-9a-f]{64}", live["cache_salt"])


@in_loop
async def test_sglang_with_no_default_priority_gets_none_and_the_flag_is_advised():
    async with attached(server := Sglang(default_priority_value=None)) as backend:
        await ask(backend, counting(1))
    assert not server.outranks(server.bodies[0], {}) and "--default-priority-value 0" in backend.info.advice[0]


class Qwen3(Vllm):
    """Its template puts an empty thought before a message that is left open, which changes the answer."""

    def words(self, body):
        return [*super().words(body), "</think>"] if body.get("continue_final_message") else super().words(body)


class Qwen3WithoutIds(Qwen3):
    reports_token_ids = False


@pytest.mark.parametrize(
    ("make", "fields", "can_resume"),
    [
        (Vllm, {}, True),
        (Sglang, {"messages": None, "text": "Count now"}, True),
        (Vllm, {"schema": {}}, False),
        (Vllm, {"messages": None, "token_ids": [-1, -1], "forwarded": Forwarded({"min_p": 0.1})}, True),
        (Vllm, {"forwarded": Forwarded({"novel": 1})}, False),
        (Sglang, {"forwarded": Forwarded({"repetition_penalty": 1.1})}, False),
        (Qwen3, {}, True),
        (Qwen3WithoutIds, {}, False),
        (Ollama, {}, False),
    ],
)
@in_loop
async def test_live_work_stops_a_queued_request_whose_answer_and_usage_do_not_show_it(make, fields, can_resume):
    async with attached(server := make()) as backend:
        backend.apply_controls(Controls(slack=0))
        queued = ask(backend, counting(100, **fields))
        for stop in (20, 40):
            await until(lambda: backend.status().queued_tokens >= stop)  # noqa: B023
            server.moving.clear()
            live = ask(backend, counting(2), Tier.SYNC)
            await until(lambda: [body["max_tokens"] for body in server.running] == [2])
            server.moving.set()
            await live
        answer = await queued
    assert (answer.choices[0].text, answer.usage) == (counted(100), Usage(2, 1, 100))
    assert (server.bodies[-1]["max_tokens"] <= 60) == can_resume and answer.choices[0].extra is None


@pytest.mark.parametrize("make", [Vllm, Sglang, Ollama])
@in_loop
async def test_a_token_target_lets_queued_work_finish_beside_a_live_stream(make):
    async with attached(server := make()) as backend:
        backend.apply_controls(Controls(slack=0))
        live = ask(backend, counting(5000), Tier.SYNC)
        await until(lambda: server.made)
        queued = [ask(backend, counting(20)) for _ in range(3)]
        await until(lambda: backend.status().target_estimates)
        assert len(server.bodies) == 1
        backend.apply_controls(Controls(slack=0, token_target_ms=5000))
        assert [answer.choices[0].text for answer in await asyncio.gather(*queued)] == [counted(20)] * 3
        assert live.cancel()
        by_slack, *by_target = backend.status().target_estimates
    assert by_slack.queued_tokens_per_s == 0 < by_target[-1].queued_tokens_per_s


@pytest.mark.parametrize("make", [Vllm, Sglang])
@in_loop
async def test_direct_traffic_is_told_from_ours_by_the_gauges(make):
    async with attached(server := make(), slots=4) as backend:
        backend.apply_controls(Controls(slack=0))
        queued = [ask(backend, counting(300)) for _ in range(3)]
        await until(lambda: server.made > 450)
        assert len(server.bodies) == 3
        server.direct = 1
        server.moving.clear()
        await until(lambda: not server.running)
        server.direct = 0
        server.moving.set()
        assert [answer.choices[0].text for answer in await asyncio.gather(*queued)] == [counted(300)] * 3


@pytest.mark.parametrize("status", [429, 503, 500])
@in_loop
async def test_a_server_that_fails_everything_costs_no_item_and_refuses_live_requests(status):
    async with attached(server := Vllm()) as backend:
        tries = []
        server.status = lambda body: tries.append(body) or status
        queued = ask(backend, counting(3))
        with pytest.raises(RequestError) as refusal:
            await ask(backend, counting(1), Tier.SYNC)
        await until(lambda: len(tries) > (9 if status == 500 else 4))
        server.status = lambda _: 200
        assert (await queued).choices[0].text == counted(3)
    assert refusal.value.failure.kind is (Kind.INTERNAL if status == 500 else Kind.NO_CAPACITY)


@in_loop
async def test_a_hang_holds_the_item():
    async with attached(server := Vllm(), hang_s=0.2) as backend:
        server.moving.clear()
        queued = ask(backend, counting(3))
        await until(lambda: len(server.bodies) > 1)
        server.moving.set()
        assert (await queued).choices[0].text == counted(3)


@pytest.mark.parametrize(("status", "kind"), [(400, Kind.INVALID_REQUEST), (500, Kind.INTERNAL)])
@in_loop
async def test_an_item_that_a_working_server_rejects_fails_alone(status, kind):
    async with attached(server := Vllm()) as backend:
        server.status = lambda body: status if body["max_tokens"] == 13 else 200
        bad, good = await asyncio.gather(ask(backend, counting(13)), ask(backend, counting(3)), return_exceptions=True)
    assert bad.failure.kind is kind and "not this one" in str(bad) and good.choices[0].text == counted(3)


@in_loop
async def test_tools_images_schemas_and_reasoning_pass_through():
    def piece(index, **function):
        return {"choices": [{"delta": {"tool_calls": [{"index": index, "id": f"c{index}", "function": function}]}}]}

    server, tools = Vllm(), Tools((Tool("f", "", {}), Tool("g", "", {})), required=True, named="f")
    server.script = [{"choices": [{"delta": {"reasoning": "Hm."}}]}, piece(0, name="f", arguments='{"a"')]
    server.script += [
        piece(0, arguments=": 1}"),
        piece(1, name="g", arguments="{}"),
        {"choices": [{"finish_reason": "stop"}]},
    ]
    history = [*HI, {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"a": 0}}]}]
    image = Image(image_part(image_file())["image_url"]["url"], 0, 5)
    async with attached(server) as backend:
        (choice,) = (
            await ask(backend, counting(9, messages=history, tools=tools, schema={"type": "object"}, images=(image,)))
        ).choices
    assert (choice.reasoning, choice.finish_reason, choice.structured) == ("Hm.", "tool_calls", True)
    assert [(call.id, call.name, call.arguments) for call in choice.calls] == [
        ("c0", "f", '{"a": 1}'),
        ("c1", "g", "{}"),
    ]
    (body,) = server.bodies
    assert [part.get("text") or part["image_url"]["url"] for part in body["messages"][0]["content"]] == [
        "Count",
        image.url,
        " now",
    ]
    assert body["messages"][1]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 0}'}
    assert body["tool_choice"]["function"] == {"name": "f"} and body["response_format"]["json_schema"]["schema"] == {
        "type": "object"
    }


@pytest.mark.parametrize("tier", Tier)
@in_loop
async def test_choices_share_one_prompt(tier):
    async with attached(Vllm()) as backend:
        answer = await ask(backend, counting(3, n=2), tier)
    assert ([choice.text for choice in answer.choices], answer.usage) == ([counted(3)] * 2, Usage(2, 1, 6))


@in_loop
async def test_queued_texts_are_embedded_a_few_at_a_time_and_keep_their_order():
    async with attached(server := Embedder()) as backend:
        answer = await ask(backend, EncodeRequest(tuple("a" * length for length in range(40))))
    assert [vector[0] for vector in answer.floats()] == list(range(40)) and answer.usage.prompt_tokens == 40
    assert [len(body["input"]) for body in server.bodies[-3:]] == [16, 16, 8]


@in_loop
async def test_an_item_that_is_always_turned_away_holds_up_no_other_and_ends():
    async with attached(server := Vllm(), slots=1) as backend:
        server.status = lambda body: 403 if body["max_tokens"] == 13 else 200
        stuck = ask(backend, counting(13))
        assert (await ask(backend, counting(3))).choices[0].text == counted(3)
        with pytest.raises(RequestError, match="HTTP 403"):
            await stuck


@in_loop
async def test_a_shared_cache_that_overflows_fails_no_item():
    async with attached(server := Vllm()) as backend:
        server.reason, server.status = (
            "Context size has been exceeded.",
            lambda _: 500 if len(server.running) > 1 else 200,
        )
        answers = await asyncio.gather(*(ask(backend, counting(30)) for _ in range(6)))
    assert [answer.choices[0].text for answer in answers] == [counted(30)] * 6


@in_loop
async def test_a_raw_prompt_with_no_limit_may_fill_the_context():
    async with attached(server := Vllm()) as backend:
        server.token_s = 0
        assert (await ask(backend, counting(None, messages=None, text="Count"))).usage.completion_tokens > 490


@in_loop
async def test_sglang_is_asked_for_an_adapter_of_the_base_model():
    (server := Sglang()).adapters = ["pirate"]
    async with attached(server) as backend:
        await ask(backend, counting(1, forwarded=Forwarded(adapter="pirate")))
    assert (backend.model.capabilities.adapters, server.bodies[0]["model"]) == (("pirate",), "theirs:pirate")


@in_loop
async def test_a_server_that_the_trial_image_brings_down_is_attached_without_images():
    class Crashing(Vllm):
        images, down_for = 0, 0

        async def answer(self, request):
            if b"image_url" in await request.read():
                self.images, self.down_for = self.images + 1, 3
            if self.down_for:
                self.down_for -= 1
                request.transport.abort()
            return await super().answer(request)

    async with attached(server := Crashing()) as backend:
        assert (await ask(backend, counting(1))).choices[0].text == counted(1)
    assert (server.images, backend.model.capabilities.vision) == (1, False)


@in_loop
async def test_ollama_is_held_to_one_call_when_parallel_calls_are_off():
    calls = [{"index": index, "id": "c", "function": {"name": "f", "arguments": "{}"}} for index in (0, 1)]
    (server := Ollama()).script = [{"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}]}]
    async with attached(server) as backend:
        answer = await ask(backend, counting(9, tools=Tools((Tool("f", "", {}),), parallel=False)))
    assert len(answer.choices[0].calls) == 1


@pytest.mark.parametrize("value", [2**70, json.loads("[" * 40 + "]" * 40), "a" * 2000], ids=["large", "deep", "long"])
@in_loop
async def test_a_field_of_the_answer_that_cannot_be_kept_fails_the_request(value, monkeypatch):
    monkeypatch.setattr(extra_fields, "MAX_BYTES", 1000)
    (server := Vllm()).script = [{"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}], "novel": value}]
    async with attached(server) as backend:
        with pytest.raises(RequestError, match="server failed"):
            await ask(backend, counting(1), Tier.SYNC)

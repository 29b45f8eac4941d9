"""Each thing that account A does. An action checks that it took effect, and returns what A got."""

import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from benchmarks.isolation.account import AI, Failed
from benchmarks.isolation.bystander import RESTARTS_S, item
from benchmarks.isolation.faulty.sitecustomize import KILLS_ENGINE, KILLS_WORKER, OUT_OF_MEMORY
from benchmarks.isolation.neighbour import Neighbour, listed, statuses, summary
from tests.support import schemas

PLACES = 64
"""The server's `--max-sync-requests`. The default is the most choices that a call may have, so none could exceed it."""
_titles = map("schema {}".format, itertools.count())


@dataclass(frozen=True)
class Scenario:
    name: str
    backend: Literal["native", "mock"]
    action: Callable[[Neighbour], Awaitable[str]]
    share: float | None = 0.5
    """B's fair share of the queue's rate. None where A's work outranks all queued work, so that B is owed none."""
    one_request_a_minute: bool = False
    restarts: bool = False
    """A takes the only replica down. B has items in it at the time, and measures once it is back."""


def _with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Each has a title of its own, so that no cache answers for it."""
    response_format = {"type": "json_schema", "json_schema": schema | {"title": next(_titles)}}
    return {"prompt": "Answer in JSON.", "max_tokens": 16, "response_format": response_format}


async def doubling_schema(a: Neighbour) -> str:
    return summary(await a.repeat(lambda: a.run(_with_schema(schemas.doubling()))), 400)


async def slow_pattern(a: Neighbour) -> str:
    return summary(await a.repeat(lambda: a.run(_with_schema(schemas.SLOW_PATTERN))), 200, 400)


async def wide_schema(a: Neighbour) -> str:
    schema = schemas.wide(5000, required=False)
    return (await a.outcome(await a.keep_queued(lambda: [_with_schema(schema)])))[1]


async def bad_items(a: Neighbour, fault: str, count: int = 80, **fields: object) -> str:
    """Every one of them must fail."""
    batch = await a.keep_queued(lambda: [item(prompt=f"{fault} {n}", **fields) for n in range(count)])
    failed, text = await a.outcome(batch)
    if failed != count:
        raise Failed(text)
    return f"{text}; the mock did it {await a.mock_count(fault)} times"


async def one_odd_answer(a: Neighbour, fault: str, **fields: object) -> str:
    """The ten other items of its batch must succeed."""
    failed, text = await a.outcome(
        await a.keep_queued(lambda: [item(prompt=fault, **fields), *(item(**fields) for _ in range(10))])
    )
    if failed > 1:
        raise Failed(text)
    return f"{text}; the mock did it {await a.mock_count(fault)} times"


async def deadly_item(a: Neighbour, **fields: object) -> str:
    began = time.monotonic()
    failed, text = await a.outcome(await a.submit([item(**fields)]), RESTARTS_S)
    if not failed:
        raise Failed("the item succeeded")
    return f"{text}, after {time.monotonic() - began:.0f} s"


async def deadly_live_request(a: Neighbour) -> str:
    answers, deadline = [], time.monotonic() + RESTARTS_S
    while len(answers) < 3 and time.monotonic() < deadline:
        if (await a.run(item(max_tokens=1))).status == 200:
            await asyncio.sleep(0.3)  # B's items start again.
            answers.append(await a.run(item(seed=KILLS_ENGINE)))
        await asyncio.sleep(0.3)
    if len(answers) < 3:
        raise Failed(f"the engine did not come back after crash {len(answers)}")
    return summary(answers, 429, 500, 502, 503)


async def out_of_memory(a: Neighbour) -> str:
    failed, text = await a.outcome(await a.keep_queued(lambda: [item(seed=OUT_OF_MEMORY)]))
    if not failed:
        raise Failed("the item succeeded")
    return text


async def many_choices(a: Neighbour) -> str:
    info = await a.info(await a.keep_queued(lambda: [item(n=16, temperature=1) for _ in range(80)]))
    done, tokens = info["progress"]["succeeded"], info["usage"]["completion_tokens"]
    text = f"{done} of 80 succeeded meanwhile, with {tokens:,} output tokens"
    if not done or info["progress"]["failed"] or tokens != done * 16 * item()["max_tokens"]:
        raise Failed(text)
    return text


async def held_calls(a: Neighbour, **fields: object) -> str:
    """More calls than a replica has places. The 429s show that A holds them all."""
    body = {"model": a.model, "prompt": "Go on.", "max_tokens": 2000, "ignore_eos": True} | fields
    connections = [(await a.send_raw("/v1/completions", body))[0] for _ in range(PLACES + 8)]
    await asyncio.sleep(1)
    await a.hold()
    counts = statuses(connections)
    if not counts["429"] or counts.keys() - {"200", "429", "nothing yet"}:
        raise Failed(listed(counts))
    return listed(counts)


async def oversized_call(a: Neighbour) -> str:
    prompts = [f"Prompt {n}" for n in range(PLACES + 8)]
    answers = await a.repeat(lambda: a.complete(prompt=prompts, max_tokens=4))
    if any(each.status == 200 and len(each.json()["choices"]) != len(prompts) for each in answers):
        raise Failed("an answer lacks some choices")
    return summary(answers, 200, 400)


async def hanging_webhooks(a: Neighbour) -> str:
    held: list[asyncio.StreamWriter] = []
    async with AsyncExitStack() as stack:
        for number in range(16):
            server = await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0)
            stack.callback(server.close)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
            events = ["cf.workersAi.model.batch.queued", "cf.workersAi.model.batch.succeeded"]
            endpoint = {"name": str(number), "url": url, "event_types": events}
            made = await a.call("POST", "/v1/webhook_endpoints", endpoint)
            stack.push_async_callback(a.call, "DELETE", f"/v1/webhook_endpoints/{made.json()['id']}")
        for batch in [await a.submit([item()]) for _ in range(20)]:
            await a.wait(batch, 10)
        await asyncio.sleep(1)
        hanging = len(held)
        await a.hold()
    if hanging < 16:
        raise Failed(f"only {hanging} deliveries hung")
    return f"{hanging} deliveries hung as B began"


async def unfinished_uploads(a: Neighbour) -> str:
    body = json.dumps({"queueRequest": True, "requests": [{"prompt": "x" * 999_980}] * 60}).encode()
    a.begin()
    uploads = await asyncio.gather(*(a.send_raw(f"{AI}/run/{a.model}", body, withheld=1) for _ in range(15)))
    await a.hold()
    sent = [count for _, count in uploads]
    text = f"{sum(sent) / 1e6:,.0f} MB sent; {listed(statuses([connection for connection, _ in uploads]))}"
    if max(sent) < len(body) - 1:
        raise Failed(f"no upload reached its last byte: {text}")
    return text


async def unread_polls(a: Neighbour) -> str:
    batch = await a.submit([item(prompt=f"!large {n}", max_tokens=100) for n in range(60)])
    if (progress := (await a.wait(batch, 60))["progress"])["succeeded"] < 60:
        raise Failed(f"the 60 MB batch ended as {progress}")
    a.begin()
    polls = [(await a.send_raw(f"{AI}/run/{a.model}", {"request_id": batch}))[0] for _ in range(15)]
    pages = [(await a.send_raw(f"{AI}/batches/{batch}/results?limit=1000"))[0] for _ in range(15)]
    await a.hold()
    text = f"polls: {listed(statuses(polls))}; pages: {listed(statuses(pages))}"
    if not statuses(polls)["200"]:
        raise Failed(text)
    return text


async def many_values(a: Neighbour, field: str, value: bytes, count: int) -> str:
    head = b'{"prompt":"Hello.",' if field != "messages" else b"{"
    body = b'%b"%b":[%b]}' % (head, field.encode(), b",".join([value] * count))
    answers = await a.repeat(lambda: a.run(body))
    if not all(b"values" in each.body for each in answers):
        raise Failed(f"the limit on values is not named: {summary(answers, 400, 413)}")
    return summary(answers, 400, 413)


_gateway = partial(Scenario, backend="mock", share=1.0, one_request_a_minute=True)

SCENARIOS = [
    Scenario("doubling-schema", "native", doubling_schema, share=1.0),
    Scenario("slow-pattern", "native", slow_pattern),
    Scenario("wide-schema", "native", wide_schema),
    Scenario("many-choices", "native", many_choices),
    Scenario("flex-calls", "native", partial(held_calls, service_tier="flex")),
    Scenario("unread-streams", "native", partial(held_calls, stream=True), share=None),
    Scenario("out-of-memory", "native", out_of_memory),
    Scenario("live-kills-engine", "native", deadly_live_request, share=1.0, restarts=True),
    *(
        Scenario(fault, "mock", partial(bad_items, fault=f"!{fault}"))
        for fault in ("half-stream", "error-body", "status-500")
    ),
    Scenario("comments", "mock", partial(bad_items, fault="!comments", count=1)),
    Scenario("null-logprob", "mock", partial(one_odd_answer, fault="!null-logprob", logprobs=True)),
    Scenario("huge-usage", "mock", partial(one_odd_answer, fault="!huge-usage")),
    Scenario("oversized-call", "mock", oversized_call, share=None),
    Scenario("hanging-webhooks", "mock", hanging_webhooks, share=1.0),
    _gateway("unfinished-uploads", action=unfinished_uploads),
    _gateway("unread-polls", action=unread_polls),
    _gateway("empty-arrays", action=partial(many_values, field="ignored", value=b"[]", count=2_600_000)),
    _gateway(
        "many-messages",
        action=partial(many_values, field="messages", value=b'{"role":"user","content":"a"}', count=230_000),
    ),
    Scenario("kills-server", "mock", partial(deadly_item, prompt="!crash"), share=1.0, restarts=True),
    Scenario("kills-worker", "mock", partial(deadly_item, seed=KILLS_WORKER), share=1.0, restarts=True),
]

"""Whatever an attached server sends, as events or as Prometheus text, gives a value or one of our own errors."""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from aiohttp import web

from slackwater.core.attachments import Attachment
from slackwater.core.errors import RequestError
from slackwater.core.models import Capabilities
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.results import Generation
from slackwater.store import codec
from slackwater.workers.backends.attached.gauges import read_load
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream
from slackwater.workers.backends.attached.wire import StreamReader
from tests.fuzz.mutations import in_pieces, mutated_bytes, mutated_value, sometimes_mutated

LOGPROB = {"token": "a", "logprob": -0.5}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
EVENTS = [
    {"choices": [{"delta": {"content": "a"}, "logprobs": {"content": [{**LOGPROB, "top_logprobs": [LOGPROB]}]}}]},
    {"choices": [{"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}}]},
    {"choices": [{"delta": {"reasoning": "r", "tool_calls": [CALL]}, "finish_reason": "stop"}], "error": None},
    {"choices": [{"delta": {"audio": {"data": "a"}}, "token_ids": [1], "stop_reason": 1}], "novel": {"a": [1]}},
    {"timings": {"cache_n": 1, "prompt_n": 2, "predicted_n": 3}},
    {"usage": {"prompt_tokens": 3, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}},
]
METRICS = """# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{{model_name="m",engine="0"}} {}
vllm:num_requests_waiting{{model_name="a \\" }} b"}} {} 1700000000
vllm:kv_cache_usage_perc {}
"""
NUMBERS = ["0", "2.0", "0.5", "3e2", "1", "-1", "NaN", "+Inf", "-Inf", "1e308"]


@pytest.fixture
def server():
    """It answers every request with `pieces`. `run` runs a coroutine on its loop, and `upstream` is its client."""
    server = SimpleNamespace(pieces=[])

    async def answer(request):
        await request.read()
        await (response := web.StreamResponse()).prepare(request)
        for piece in server.pieces:
            await response.write(piece)
        return response

    async def start():
        await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner, Upstream(Attachment("m", f"http://127.0.0.1:{runner.addresses[0][1]}"))

    with asyncio.Runner() as loop:
        server.run, (runner, server.upstream) = loop.run, loop.run(start())
        yield server
        loop.run(server.upstream.aclose())
        loop.run(runner.cleanup())


def test_events(fuzz, server):
    async def generation():
        reader = StreamReader(GenerateRequest(text="a", sampling=Sampling(logprobs=1)))
        async with aclosing(server.upstream.events("/v1/completions", {}, 60, reader.progress)) as events:
            deltas = [delta async for event in events if (delta := reader.read(event))]
        return Generation.from_deltas([*deltas, reader.last()])

    def check(rng):
        lines = [*(f"data: {json.dumps(event)}" for event in mutated_value(rng, EVENTS)), ": ping", "data: [DONE]", ""]
        server.pieces = in_pieces(rng, sometimes_mutated(rng, rng.choice(["\n\n", "\r\n\r\n"]).join(lines).encode()))
        try:
            answer = server.run(generation())
        except (RequestError, ServerError, ServerUnavailable):
            return False
        assert codec.encode_outcome(answer)[0] is answer, "it can be stored"
        return True

    assert fuzz(check, 200) == {True, False}


def test_prometheus_text(fuzz, server):
    info = ServerInfo(ServerKind.VLLM, "m", 512, Capabilities())

    def check(rng):
        text = METRICS.format(*rng.choices(NUMBERS, k=3)).encode()
        server.pieces = [mutated_bytes(rng, text) if rng.random() < 0.7 else text]
        if (load := server.run(read_load(server.upstream, info))) is not None:
            assert 0 <= load.requests <= 2**31
        return load is None

    assert fuzz(check, 200) == {True, False}


def test_a_gauge_past_the_range_of_a_float_gives_no_load(server):
    server.pieces = [METRICS.format("9" * 400, "1.0", "0").encode()]
    assert server.run(read_load(server.upstream, ServerInfo(ServerKind.VLLM, "m", 512, Capabilities()))) is None

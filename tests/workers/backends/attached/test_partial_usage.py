"""What a request has used when it is aborted on an attached server."""

import asyncio

import pytest

from slackwater.core.requests import EncodeRequest, Tier
from slackwater.core.results import Usage
from slackwater.workers.backends.partial_usage import PartialUsage
from tests.workers.backends.attached.doubles import Embedder, Ollama, Vllm, attached
from tests.workers.backends.attached.test_backend import ask, counting, in_loop, until


async def abort_when(condition, backend, request, tier):
    (partial_usage := PartialUsage()).make_current()
    answer = ask(backend, request, tier)
    await until(condition)
    answer.cancel()
    await asyncio.wait([answer])
    return await partial_usage.read()


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.FLEX])
@pytest.mark.parametrize(("make", "prompt_tokens", "cached_tokens"), [(Vllm, 2, 1), (Ollama, 100, 0)])
@in_loop
async def test_the_prompt_counts_once_and_is_estimated_if_the_server_gives_no_count(
    make, prompt_tokens, cached_tokens, tier
):
    request = counting(500, n=2, messages=None, text="x" * 396 + " now")
    async with attached(server := make()) as backend:
        before = server.made
        usage = await abort_when(lambda: server.made >= before + 20, backend, request, tier)
        await until(lambda: not server.running)
    assert (usage.prompt_tokens, usage.cached_tokens) == (prompt_tokens, cached_tokens)
    assert 10 < usage.completion_tokens <= server.made - before


@in_loop
async def test_a_generation_with_no_token_yet_has_used_nothing():
    async with attached(server := Vllm()) as backend:
        server.moving.clear()
        assert await abort_when(lambda: server.running, backend, counting(5), Tier.SYNC) == Usage()


class StallsAtItsSecondCall(Embedder):
    stalled = False

    async def answer(self, request):
        if request.path == "/v1/embeddings" and self.bodies and len(self.bodies[-1]["input"]) == 16:
            self.stalled = True
            await asyncio.Event().wait()
        return await super().answer(request)


@in_loop
async def test_embeddings_count_as_the_server_answered_them_and_those_in_flight_by_their_length():
    async with attached(server := StallsAtItsSecondCall()) as backend:
        usage = await abort_when(lambda: server.stalled, backend, EncodeRequest(("x" * 40,) * 48), Tier.FLEX)
    assert usage == Usage(16 + 16 * 10)

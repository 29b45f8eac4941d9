import asyncio

import pytest

from slackwater.core.requests import Tier
from slackwater.workers.backends.shared_slots import SharedSlots
from tests.workers.backends.attached.doubles import Vllm, attached
from tests.workers.backends.attached.test_backend import ask, counted, counting, in_loop, until


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.FLEX])
@in_loop
async def test_another_accounts_call_reaches_the_server_ahead_of_those_beyond_its_slots(tier):
    async with attached(server := Vllm()) as backend:
        shared = SharedSlots(backend, 2)
        server.moving.clear()
        flood = [ask(shared, counting(2), tier) for _ in range(8)]
        await until(lambda: server.bodies)
        other = ask(shared, counting(3), tier, "bob")
        server.moving.set()
        answers = await asyncio.gather(other, *flood)
    assert [each.choices[0].text for each in answers] == [counted(3)] + [counted(2)] * 8
    assert [body["max_tokens"] for body in server.bodies].index(3) <= 2

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from slackwater.engine.messages import STAGING_SLOTS, StagingLayout
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.workers.kv_transfer.importer import Imported
from slackwater.workers.kv_transfer.staging import SLOTS_PER_ACCOUNT, Staging


@pytest.fixture
def staging(tmp_path):
    (path := tmp_path / "buffer").write_bytes(bytes(STAGING_SLOTS * 2 * 16))
    return Staging(StagingLayout(path, 16, 2, "cpu"), "weights")


def test_one_account_cannot_take_the_slots_that_others_need(staging):
    async def scenario():
        async with AsyncExitStack() as held:
            slots = [await held.enter_async_context(staging.slot("alice")) for _ in range(SLOTS_PER_ACCOUNT)]
            another = asyncio.create_task(held.enter_async_context(staging.slot("alice")))
            await asyncio.sleep(0)
            slots.append(await held.enter_async_context(staging.slot("bob")))
            assert (another.done(), len({slot.position for slot in slots})) == (False, SLOTS_PER_ACCOUNT + 1)
            another.cancel()

    asyncio.run(scenario())


def test_a_slot_is_not_reused_while_the_engine_may_still_copy_it(staging):
    async def position(user=None):
        async with staging.slot("alice") as slot:
            if user:
                await slot.lend_to(user)
            return slot.position

    async def scenario():
        first, reply = await position(), asyncio.get_running_loop().create_future()
        leaving = asyncio.create_task(position(reply))
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        assert await position() != first
        reply.set_result(None)
        await asyncio.sleep(0)
        assert await position() == first

    asyncio.run(scenario())


def test_the_digest_follows_the_weights_and_not_their_folder(tmp_path):
    def digest(name, weights, quantize=None):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(bytes(1 << 19) + weights * (1 << 19))
        return Checkpoint("m", folder, SimpleNamespace(quantization=quantize), frozenset()).digest()

    assert digest("a", b"1") == digest("b", b"1")
    assert len({digest("c", b"1"), digest("d", b"2"), digest("e", b"1", "int8")}) == 3


@pytest.mark.parametrize(
    ("spans", "cached_by_peer", "matched", "hits"),
    [
        ([], 0, 96, 96),
        ([range(96)], 0, 96, 0),
        ([range(32, 64), range(64, 128)], 0, 128, 32),
        ([range(32, 128)], 96, 128, 96),
        ([range(32, 128)], 0, 64, 32),
        ([range(32, 128)], 96, 0, 0),
    ],
    ids=["no transfer", "all computed", "a local prefix", "the peer's hits", "half evicted", "all evicted"],
)
def test_tokens_that_were_computed_for_the_request_are_not_cache_hits(spans, cached_by_peer, matched, hits):
    assert Imported(spans, cached_by_peer).cached_tokens(matched) == hits

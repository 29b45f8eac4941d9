import asyncio
from contextlib import aclosing

import pytest

from slackwater.core.results import Delta, Usage
from slackwater.protocol.common.choices import merge_choices


async def stream(*arrivals):
    for arrival in arrivals:
        if isinstance(arrival, Exception):
            raise arrival
        yield arrival


def merge(streams, **options):
    async def collect():
        return [delta async for _, deltas in merge_choices(streams, **options) for delta in deltas]

    return asyncio.run(collect())


def test_choices_are_numbered_by_prompt_and_every_prompt_is_counted():
    streams = [stream([Delta(0, "a"), Delta(1, "b", usage=Usage(10, 4, 2))]) for _ in range(2)]
    deltas = merge(streams, choices_each=2)
    assert [delta.index for delta in deltas] == [0, 1, 2, 3]
    assert [delta.usage for delta in deltas] == [None, None, None, Usage(20, 8, 4)]


def test_a_shared_prompt_is_counted_as_the_first_stream_reports_it():
    deltas = merge([stream(Delta(usage=Usage(10, cached, 2))) for cached in (0, 8, 8)], shared_prompt=True)
    assert [(delta.index, delta.usage) for delta in deltas] == [(0, None), (1, None), (2, Usage(10, 0, 6))]


def test_an_error_in_one_stream_is_raised_and_closes_the_others():
    async def scenario():
        closed = asyncio.Event()

        async def endless():
            try:
                yield Delta(text="a")
                await asyncio.Event().wait()
            finally:
                closed.set()

        with pytest.raises(ValueError, match="bad prompt"):
            async for _ in merge_choices([endless(), stream(ValueError("bad prompt"))]):
                pass
        await asyncio.wait_for(closed.wait(), 10)

    asyncio.run(scenario())


def test_streams_are_read_only_as_fast_as_their_reader():
    made = []

    async def long():
        for _ in range(1000):
            made.append(delta := Delta(text="a"))
            yield delta

    async def scenario():
        async with aclosing(merge_choices([long(), long()])) as arrivals:
            await anext(arrivals)
            for _ in range(100):
                await asyncio.sleep(0)

    asyncio.run(scenario())
    assert len(made) < 10

"""Merges the output streams of several requests into one stream with several choices."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from slackwater.core.results import Delta, Usage

Stream = AsyncGenerator[Delta | list[Delta], None]
"""One request's deltas, singly or in groups. Its last delta carries its usage."""


async def merge_choices(
    streams: Sequence[Stream], *, choices_each: int = 1, shared_prompt: bool = False
) -> AsyncGenerator[tuple[int, list[Delta]], None]:
    """Yield deltas as they arrive, with the number of the stream that they came from.

    Choice `i` of stream `s` gets the index `s * choices_each + i`. Only the very last delta has a usage, which is the
    sum of all streams'. With `shared_prompt`, only the first stream's prompt tokens are counted. An error in one stream
    is raised here, and closes the others. The streams are read only as fast as the result is.
    """
    arrivals: asyncio.Queue[tuple[int, Delta | list[Delta] | Exception]] = asyncio.Queue(len(streams))

    async def read(number: int, stream: Stream) -> None:
        try:
            async with aclosing(stream):
                async for arrival in stream:
                    await arrivals.put((number, arrival))
        except Exception as error:
            await arrivals.put((number, error))

    readers = [asyncio.create_task(read(number, stream)) for number, stream in enumerate(streams)]
    total, unfinished = Usage(), len(streams)
    try:
        while unfinished:
            number, arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            deltas = []
            for delta in [arrival] if isinstance(arrival, Delta) else arrival:
                if usage := delta.usage:
                    total += Usage(completion_tokens=usage.completion_tokens) if shared_prompt and number else usage
                    unfinished -= 1
                index = number * choices_each + delta.index
                deltas.append(replace(delta, index=index, usage=None if unfinished else total))
            yield number, deltas
    finally:
        for reader in readers:
            reader.cancel()

"""Several streams, each of one choice, as one answer."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from slackwater.core.results import Delta, Usage

Deltas = AsyncGenerator[Delta, None]


def merged(choices: list[Deltas]) -> Deltas:
    return choices[0] if len(choices) == 1 else _interleaved(choices)


async def _interleaved(choices: list[Deltas]) -> Deltas:
    """They share a prompt, which is counted once."""
    arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    async def pump(index: int, deltas: Deltas) -> None:
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    arrivals.put_nowait(replace(delta, index=index))
        except Exception as error:
            arrivals.put_nowait(error)

    pumps = [asyncio.create_task(pump(index, deltas)) for index, deltas in enumerate(choices)]
    total, unfinished = Usage(), len(choices)
    try:
        while unfinished:
            if isinstance(delta := await arrivals.get(), Exception):
                raise delta
            if delta.usage:
                total += Usage(completion_tokens=delta.usage.completion_tokens) if delta.index else delta.usage
                unfinished -= 1
            yield replace(delta, usage=None if unfinished else total)
    finally:
        for task in pumps:
            task.cancel()

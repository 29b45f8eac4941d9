"""A request with `n` > 1 is sent to the attached server `n` times. This merges the streams that come back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from slackwater.core.results import Delta
from slackwater.protocol.common.choices import merge_choices

Deltas = AsyncGenerator[Delta, None]


def merged(choices: list[Deltas]) -> Deltas:
    return choices[0] if len(choices) == 1 else _interleaved(choices)


async def _interleaved(choices: list[Deltas]) -> Deltas:
    async with aclosing(merge_choices(choices, shared_prompt=True)) as arrivals:
        async for _, (delta,) in arrivals:
            yield delta

"""A request with `n` > 1 is sent to the attached server `n` times. This merges what comes back."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Delta, Usage
from slackwater.protocol.common.choices import merge_choices
from slackwater.protocol.common.token_estimate import estimate_prompt_tokens

Deltas = AsyncGenerator[Delta, None]


def merged(choices: list[Deltas]) -> Deltas:
    return choices[0] if len(choices) == 1 else _interleaved(choices)


def merged_usage(request: GenerateRequest, so_far: Sequence[Usage]) -> Usage:
    """The usage of choices that were aborted. The prompt counts once, and is estimated if the server gave no count."""
    first = next((usage for usage in so_far if usage.total_tokens), None)
    if first is None:
        return Usage()
    prompt_tokens = first.prompt_tokens or estimate_prompt_tokens([request])
    return Usage(prompt_tokens, first.cached_tokens, sum(usage.completion_tokens for usage in so_far))


async def _interleaved(choices: list[Deltas]) -> Deltas:
    async with aclosing(merge_choices(choices, shared_prompt=True)) as arrivals:
        async for _, (delta,) in arrivals:
            yield delta

"""A prompt's tokens, estimated from its length where no tokenizer is at hand."""

from collections.abc import Iterable

from slackwater.core.requests import GenerateRequest
from slackwater.protocol.internal import LiveRequest

CHARACTERS_PER_TOKEN = 4


def estimate_prompt_tokens(requests: Iterable[LiveRequest]) -> int:
    return sum(
        len(each.token_ids)
        if isinstance(each, GenerateRequest) and each.token_ids
        else each.characters // CHARACTERS_PER_TOKEN
        for each in requests
    )

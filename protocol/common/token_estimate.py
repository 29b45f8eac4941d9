"""A prompt's tokens, estimated from its length where no tokenizer is at hand."""

from collections.abc import Iterable
from typing import Protocol

from slackwater.core.requests import GenerateRequest

CHARACTERS_PER_TOKEN = 4


class _HasPrompt(Protocol):
    @property
    def characters(self) -> int: ...


def estimate_prompt_tokens(requests: Iterable[_HasPrompt]) -> int:
    return sum(
        len(each.token_ids)
        if isinstance(each, GenerateRequest) and each.token_ids
        else each.characters // CHARACTERS_PER_TOKEN
        for each in requests
    )

"""The fields that every dialect's embedding and rerank requests share."""

from typing import Any

from pydantic import Field

from slackwater.core.prompts import prompt_name_of
from slackwater.core.requests import Forwarded, Pooling
from slackwater.protocol.common.body import optional
from slackwater.protocol.common.forwarding import forwarded_fields
from slackwater.protocol.common.options import ServingFields

MAX_TEXTS = 4096
TEXTS = f"a string, or a list of 1 to {MAX_TEXTS:,} strings"
COUNT = "a whole number from 1 to 2,147,483,647"
TEXT_LIST_LIMITS = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)

_NAME = "a string of 1 to 256 characters"
_PROMPT_FIELDS = {"prompt_name", "input_type"}


class PoolingFields(ServingFields):
    pooling: Pooling | None = optional('"mean" or "cls"; the default is the alias\'s, or else the model\'s own')
    truncate_inputs: bool | None = optional("true or false; true cuts a text that is past the context limit")
    prompt_name: str | None = optional(
        f"{_NAME}; one of the prompts that were saved with the model", min_length=1, max_length=256
    )
    input_type: str | None = optional(
        f'{_NAME}; such as "query" or "document", which chooses a prompt if `prompt_name` does not',
        min_length=1,
        max_length=256,
    )

    @property
    def chosen_prompt(self) -> str | None:
        return self.prompt_name or (self.input_type and prompt_name_of(self.input_type))

    def forwarded(self, body: dict[str, Any]) -> Forwarded:
        """The fields of `body` that Slackwater does not apply itself. An attached model's prompts are its server's."""
        return Forwarded(forwarded_fields(body, *type(self).model_fields.keys() - _PROMPT_FIELDS))

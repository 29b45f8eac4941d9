"""The fields that every dialect's embedding and rerank requests share."""

from typing import Any

from pydantic import Field

from slackwater.core.requests import Forwarded, Pooling
from slackwater.protocol.common.body import optional
from slackwater.protocol.common.forwarding import forwarded_fields
from slackwater.protocol.common.options import ServingFields

MAX_TEXTS = 4096
TEXTS = f"a string, or a list of 1 to {MAX_TEXTS:,} strings"
COUNT = "a whole number from 1 to 2,147,483,647"
TEXT_LIST_LIMITS = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)


class PoolingFields(ServingFields):
    pooling: Pooling | None = optional('"mean" or "cls"; the default is the alias\'s, or else the model\'s own')
    truncate_inputs: bool | None = optional("true or false; true cuts a text that is past the context limit")

    def forwarded(self, body: dict[str, Any]) -> Forwarded:
        """The fields of `body` that this route does not know. Slackwater applies the others itself."""
        return Forwarded(forwarded_fields(body, *type(self).model_fields))

"""The fields that every dialect's embedding and rerank requests share."""

from pydantic import Field

from slackwater.core.requests import Pooling
from slackwater.protocol.common.body import optional
from slackwater.protocol.common.options import ServingFields

MAX_TEXTS = 4096
TEXTS = f"a string, or a list of 1 to {MAX_TEXTS:,} strings"
COUNT = "a whole number from 1 to 2,147,483,647"
TEXT_LIST_LIMITS = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)


class PoolingFields(ServingFields):
    pooling: Pooling | None = optional('"mean" or "cls"; the default is the alias\'s, or else the model\'s own')
    truncate_inputs: bool | None = optional("true or false; true cuts a text that is past the context limit")

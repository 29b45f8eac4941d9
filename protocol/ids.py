"""A batch's id in OpenAI's spelling, and OpenAI's page of a list."""

import re
import uuid
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


def openai_id(prefix: str, batch_id: str) -> str:
    return f"{prefix}_{batch_id.replace('-', '')}"


def batch_id_of(prefix: str, given: str) -> str:
    """What is no such id gives one that no batch has."""
    digits = re.fullmatch(rf"{prefix}_([0-9a-f]{{32}})", given)
    return str(uuid.UUID(digits[1])) if digits else ""


class Page(Struct, Generic[T], tag_field="object", tag="list"):
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


def page_of(shown: Sequence[Any], has_more: bool) -> Page[Any]:
    return Page(list(shown), shown[0].id if shown else None, shown[-1].id if shown else None, has_more)

"""OpenAI's paginated list."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Page(Struct, Generic[T], tag_field="object", tag="list"):
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


def page_of(objects: Sequence[Any], has_more: bool) -> Page[Any]:
    return Page(list(objects), objects[0].id if objects else None, objects[-1].id if objects else None, has_more)

"""A model as each dialect lists it, and the operator's controls over it."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from slackwater.core.models import Controls
from slackwater.protocol.generation import MAX_INT32
from slackwater.protocol.reading import refusal
from slackwater.protocol.schema import Body, optional, validate
from slackwater.protocol.workers_ai import Envelope


class ModelObject(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    context_length: int
    owned_by: str = "slackwater"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelObject]


class Task(Struct):
    id: str
    name: str
    description: str


class Property(Struct):
    property_id: str
    value: str


class SearchEntry(Struct):
    id: str
    source: int
    name: str
    description: str
    task: Task
    created_at: str
    tags: list[str]
    properties: list[Property]


class PageInfo(Struct):
    page: int
    per_page: int
    count: int
    total_count: int


class SearchPage(Envelope[list[SearchEntry]], kw_only=True):
    result_info: PageInfo


class ModelSchemas(Struct):
    input: dict[str, Any]
    output: dict[str, Any]


def _stable_id(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"slackwater:{name}"))


TEXT_GENERATION = Task(_stable_id("text-generation"), "Text Generation", "Continues a prompt or answers a chat.")


def search_entry(name: str, model: str, context_length: int, created_at: float) -> SearchEntry:
    """`name` is `model` or one of its aliases."""
    return SearchEntry(
        id=_stable_id(name),
        source=1,
        name=name,
        description=f"The model {model}." if name == model else f"An alias of the model {model}.",
        task=TEXT_GENERATION,
        created_at=datetime.fromtimestamp(created_at, UTC).replace(tzinfo=None).isoformat(" ", "milliseconds"),
        tags=[],
        properties=[Property("async_queue", "true"), Property("context_window", str(context_length))],
    )


class ControlsPatch(Body, extra="forbid"):
    """A field that is left out keeps its value."""

    paused: bool = optional("true or false; true stops this model's queued work")
    slack: float = optional("a number from 0 to 100; the share that queued tokens may add to a step", ge=0, le=100)
    min_share: float = optional("a number from 0 to 1; the share of the device for a starved queue", ge=0, le=1)
    max_wait_s: float = optional("a number of seconds above 0 and at most 604,800", gt=0, le=604_800)
    max_queued: int | None = optional("a whole number from 1 to 2,147,483,647, or null for no cap", ge=1, le=MAX_INT32)
    gate_close: float = optional("a number from 0 to 1; other processes' load that stops queued work", ge=0, le=1)
    gate_open: float = optional("a number above 0 and at most 1; the load under which it resumes", gt=0, le=1)


def patched_controls(controls: Controls, value: Any) -> Controls:
    patched = replace(controls, **validate(ControlsPatch, value).model_dump(exclude_unset=True))
    if patched.gate_open > patched.gate_close:
        problem = f"({patched.gate_open}) must not be above `gate_close` ({patched.gate_close}); change them together"
        raise refusal(("gate_open",), problem)
    return patched

"""A model as Workers AI's model search lists it."""

import uuid
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from slackwater.core.models import Capabilities
from slackwater.protocol.common.capabilities import capability_names
from slackwater.protocol.workers_ai.run import Envelope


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


_TEXT_ONLY = Capabilities()


def _stable_id(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"slackwater:{name}"))


TEXT_GENERATION = Task(_stable_id("text-generation"), "Text Generation", "Continues a prompt or answers a chat.")
TASKS = {
    "generate": TEXT_GENERATION,
    "embed": Task(_stable_id("text-embeddings"), "Text Embeddings", "Turns texts into vectors."),
    "rerank": Task(_stable_id("text-classification"), "Text Classification", "Scores texts against a query."),
}


def search_entry(
    name: str, model: str, context_length: int, created_at: float, capabilities: Capabilities = _TEXT_ONLY
) -> SearchEntry:
    """`name` is `model` or one of its aliases."""
    return SearchEntry(
        id=_stable_id(name),
        source=1,
        name=name,
        description=f"The model {model}." if name == model else f"An alias of the model {model}.",
        task=TASKS[capabilities.task],
        created_at=datetime.fromtimestamp(created_at, UTC).replace(tzinfo=None).isoformat(" ", "milliseconds"),
        tags=[],
        properties=[
            Property("async_queue", "true"),
            Property("context_window", str(context_length)),
            *(Property(capability, "true") for capability in capability_names(capabilities)),
        ],
    )

"""A model as `/v1/models` lists it."""

from msgspec import Struct

MODEL = "the name of a model, as /v1/models lists it"
"""The description of every request's `model` field."""


class ModelObject(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    context_length: int
    owned_by: str = "slackwater"
    capabilities: list[str] = []


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelObject]

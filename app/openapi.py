"""The OpenAPI document. Routes read and write their own bodies, so each names its types here instead."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from slackwater.app.middleware import PUBLIC_PATHS

_REF = "#/components/schemas/"
_ACCOUNT_ID = {
    "name": "account_id",
    "in": "path",
    "required": True,
    "description": "Any value: the key decides the account.",
    "schema": {"type": "string", "default": "default"},
}


def route_spec(
    answer: Any,
    error: Any,
    *,
    body: Any = None,
    examples: Mapping[str, object] | None = None,
    accepted: Any = None,
    events: Any = None,
    parameters: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """A route's `openapi_extra`. `body` is a pydantic type; the answers are msgspec types."""
    schemas: dict[str, Any] = {}

    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=_REF + "{name}")
        schemas.update(components)
        return {media_type: {"schema": schema}}

    def any_of(kinds: Any, media_type: str = "application/json") -> dict[str, Any]:
        if not isinstance(kinds, list):
            return content(kinds, media_type)
        return {media_type: {"schema": {"anyOf": [content(kind)["application/json"]["schema"] for kind in kinds]}}}

    responses = {
        "200": {"description": "The answer.", "content": any_of(answer)},
        "default": {"description": "An error.", "content": content(error)},
    }
    if events:
        responses["200"] = {
            "description": "The answer. With `stream`, events that each hold one chunk, and then `[DONE]`.",
            "content": any_of(answer) | any_of(events, "text/event-stream"),
        }
    if accepted:
        responses["202"] = {"description": "The batch is stored and will run.", "content": content(accepted)}
    extra: dict[str, Any] = {"responses": responses, "parameters": list(parameters), "x-schemas": schemas}
    if body:
        schema = TypeAdapter(body).json_schema(ref_template=_REF + "{model}")
        schemas.update(schema.pop("$defs", {}))
        shown = {name: {"value": value} for name, value in (examples or {}).items()}
        extra["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema, "examples": shown}},
        }
    return extra


def parameter(name: str, place: str, kind: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": place, "description": description, "schema": {"type": kind}}


def document(app: FastAPI) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    schemas: dict[str, Any] = {}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            schemas.update(operation.pop("x-schemas", {}))
            if "{account_id}" in path:
                operation.setdefault("parameters", []).insert(0, _ACCOUNT_ID)
            if path not in PUBLIC_PATHS:
                operation["security"] = [{"key": []}]
            # A bad parameter gets the route's own error body, not FastAPI's.
            operation["responses"].pop("422", None)
    spec["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return spec

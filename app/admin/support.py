"""What the admin routes share."""

import asyncio
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response

from slackwater.app.http_io import Caller, json_response
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.store import Store

_TEXT: dict[str, Any] = {"max_length": 300, "pattern": r"^[^\x00]*$"}  # PostgreSQL refuses NUL.
Id = Annotated[str, Path(**_TEXT)]
Text = Annotated[str, Query(**_TEXT)]
Limit = Annotated[int, Query(ge=1, le=200)]
Before = Annotated[int | None, Query(ge=1, lt=2**63, description="The last `id` of the page before.")]


def admin_spec(answer: Any, body: Any = None) -> dict[str, Any]:
    return route_spec(answer, ErrorEnvelope, body=body)


def store_of(request: Request) -> Store:
    return Caller.of(request).gateway.store


def audit_source(request: Request) -> str:
    """Where an admin request came from, as the audit log words it."""
    origin = "the dashboard" if Caller.of(request).session else "the API"
    return f"{origin} at {request.client.host}" if request.client else origin


async def audited_response(request: Request, action: str, body: object) -> Response:
    """Record `action` in the audit log, and respond with `body`."""
    await asyncio.to_thread(store_of(request).audit.record, audit_source(request), action)
    return json_response(body)


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

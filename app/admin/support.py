"""What the admin routes share."""

import asyncio
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response

from slackwater.app.exchange import Caller, json_response
from slackwater.app.openapi import described
from slackwater.protocol.errors import ErrorEnvelope
from slackwater.store import Store

_TEXT: dict[str, Any] = {"max_length": 300, "pattern": r"^[^\x00]*$"}  # PostgreSQL refuses NUL.
Id = Annotated[str, Path(**_TEXT)]
Text = Annotated[str, Query(**_TEXT)]
Limit = Annotated[int, Query(ge=1, le=200)]
Before = Annotated[int | None, Query(ge=1, lt=2**63, description="The last `id` of the page before.")]


def answers(answer: Any, body: Any = None) -> dict[str, Any]:
    return described(answer, ErrorEnvelope, body=body)


def store_of(request: Request) -> Store:
    return Caller.of(request).gateway.store


async def logged(request: Request, action: str, answer: object) -> Response:
    """Every route that changes something answers through this."""
    way = "the dashboard" if Caller.of(request).session else "the API"
    source = f"{way} at {request.client.host}" if request.client else way
    await asyncio.to_thread(store_of(request).audit.record, source, action)
    return json_response(answer)

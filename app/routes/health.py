"""The routes that need no key."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct

from slackwater.app.gateway import Gateway
from slackwater.app.http_io import json_response
from slackwater.app.openapi import route_spec
from slackwater.app.threads import NO_ACCOUNT, Pool
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.errors import ErrorEnvelope

router = APIRouter(tags=["Health"])


class Health(Struct):
    status: str = "ok"


@router.get("/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse("dashboard")


@router.get("/health/live", openapi_extra=route_spec(Health, ErrorEnvelope))
async def live() -> Response:
    """The process is running."""
    return json_response(Health())


@router.get("/health/ready", openapi_extra=route_spec(Health, ErrorEnvelope))
async def ready(request: Request, model: str | None = None) -> Response:
    """The store answers or, with `model`, a worker for that model does. Otherwise the status is 503."""
    gateway: Gateway = request.state.gateway
    if model is None:
        await gateway.threads.run(NO_ACCOUNT, Pool.QUERY, gateway.store.database.ping)
        return json_response(Health())
    await gateway.directory.refresh()
    # A caller without a key is not told which models exist.
    known = gateway.directory.models.get(model)
    if known is None or not await gateway.sync.dispatcher.can_answer(known.name):
        raise RequestError(Kind.UNAVAILABLE, "No worker for this model is up; check its name, or wait for it to load.")
    return json_response(Health())

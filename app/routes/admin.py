"""What only the admin key may do."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response

from slackwater.app.exchange import Caller, json_response, read_json
from slackwater.app.keys import require_admin
from slackwater.app.openapi import described
from slackwater.core.models import Controls
from slackwater.protocol.catalogue import ControlsPatch, patched_controls
from slackwater.protocol.errors import ErrorEnvelope


async def _require_admin(request: Request) -> None:
    require_admin(Caller.of(request).key)


router = APIRouter(prefix="/admin", tags=["Admin"], dependencies=[Depends(_require_admin)])


@router.get("/models/{model:path}/controls", openapi_extra=described(Controls, ErrorEnvelope))
async def get_controls(model: str, request: Request) -> Response:
    gateway = Caller.of(request).gateway
    name = (await gateway.directory.model(model)).name
    return json_response(await asyncio.to_thread(gateway.store.catalogue.controls, name))


@router.patch(
    "/models/{model:path}/controls",
    openapi_extra=described(Controls, ErrorEnvelope, body=ControlsPatch, examples={"pause": {"paused": True}}),
)
async def change_controls(model: str, request: Request) -> Response:
    """The model's workers apply the change at their next heartbeat."""
    gateway = Caller.of(request).gateway
    name = (await gateway.directory.model(model)).name
    patch = await read_json(request, dict)
    controls = patched_controls(await asyncio.to_thread(gateway.store.catalogue.controls, name), patch)
    await asyncio.to_thread(gateway.store.catalogue.set_controls, name, controls)
    return json_response(controls)

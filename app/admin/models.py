"""Each model's controls and prices."""

import asyncio
import json

from fastapi import APIRouter, Request, Response

from slackwater.app.admin.support import admin_spec, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.core.models import Controls, Prices
from slackwater.protocol.admin import ControlsPatch, NewPrices, patched_controls
from slackwater.protocol.common.body import validated_fields
from slackwater.store.types import Model

router = APIRouter(prefix="/models")


@router.get("", openapi_extra=admin_spec(list[Model]))
def list_models(request: Request) -> Response:
    return json_response(store_of(request).catalogue.models())


@router.get("/{model:path}/controls", openapi_extra=admin_spec(Controls))
async def get_controls(model: str, request: Request) -> Response:
    name = (await Caller.of(request).model(model)).name
    return json_response(await asyncio.to_thread(store_of(request).catalogue.controls, name))


@router.patch("/{model:path}/controls", openapi_extra=admin_spec(Controls, ControlsPatch))
async def change_controls(model: str, request: Request) -> Response:
    """The model's workers apply the change at their next heartbeat, within half a second."""
    found, patch = await Caller.of(request).model(model), await read_json(request, dict)
    name, change = found.name, store_of(request).catalogue.change_controls
    controls = await asyncio.to_thread(
        change, name, lambda current: patched_controls(current, patch, found.capabilities)
    )
    return await audited_response(request, f"Set the controls of {name}: {json.dumps(patch)}", controls)


@router.put("/{model:path}/prices", openapi_extra=admin_spec(Prices, NewPrices))
async def set_prices(model: str, request: Request) -> Response:
    """The prices apply to usage from now on."""
    name = (await Caller.of(request).model(model)).name
    given = await read_json(request, lambda value: validated_fields(NewPrices, value))
    await asyncio.to_thread(store_of(request).catalogue.set_prices, name, prices := Prices(**given))
    return await audited_response(request, f"Set the prices of {name}: {json.dumps(given)}", prices)


@router.delete("/{model:path}/prices", openapi_extra=admin_spec(None))
async def remove_prices(model: str, request: Request) -> Response:
    name = (await Caller.of(request).model(model)).name
    await asyncio.to_thread(store_of(request).catalogue.set_prices, name, None)
    return await audited_response(request, f"Removed the prices of {name}", None)

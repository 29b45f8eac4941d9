"""Each model's controls and prices."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from slackwater.app.admin.support import admin_spec, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.core.models import Controls, Prices
from slackwater.protocol.admin import ControlsPatch, NewPrices, patched_controls
from slackwater.protocol.common.body import Body, optional, validated_fields
from slackwater.store.accounts.audit import describe_change
from slackwater.store.types import Model

router = APIRouter(prefix="/models")


class PricesPatch(Body, extra="forbid"):
    """A field that is left out keeps its value. A model that has no prices yet needs the first three."""

    input: float = optional("dollars per million tokens")
    cached_input: float = optional("dollars per million tokens that came from the cache")
    output: float = optional("dollars per million tokens")
    queued_discount: float = optional("the share off for flex and batch, from 0 to 1")


@router.get("", openapi_extra=admin_spec(list[Model]))
def list_models(request: Request) -> Response:
    return json_response(store_of(request).catalogue.models())


@router.get("/{model:path}/controls", openapi_extra=admin_spec(Controls))
async def get_controls(model: str, request: Request) -> Response:
    name = (await _model(request, model)).name
    return json_response(await asyncio.to_thread(store_of(request).catalogue.controls, name))


@router.patch("/{model:path}/controls", openapi_extra=admin_spec(Controls, ControlsPatch))
async def change_controls(model: str, request: Request) -> Response:
    """The model's workers apply the change at their next heartbeat, within half a second."""
    found, patch = await _model(request, model), await read_json(request, dict)
    before = found.controls

    def change(current: Controls) -> Controls:
        nonlocal before
        before = current
        return patched_controls(current, patch, found.capabilities)

    after = await asyncio.to_thread(store_of(request).catalogue.change_controls, found.name, change)
    action = describe_change(f"the controls of {found.name}", asdict(before), asdict(after))
    return await audited_response(request, action, after)


@router.put("/{model:path}/prices", openapi_extra=admin_spec(Prices, NewPrices))
async def set_prices(model: str, request: Request) -> Response:
    """The prices apply to usage from now on."""
    given = await read_json(request, lambda value: validated_fields(NewPrices, value))
    return await _change_prices(request, model, lambda _: Prices(**given))


@router.patch("/{model:path}/prices", openapi_extra=admin_spec(Prices, PricesPatch))
async def change_prices(model: str, request: Request) -> Response:
    """Change some of the prices, and keep the others."""
    patch = await read_json(request, dict)
    return await _change_prices(
        request, model, lambda current: Prices(**validated_fields(NewPrices, _fields_of(current) | patch))
    )


@router.delete("/{model:path}/prices", openapi_extra=admin_spec(None))
async def remove_prices(model: str, request: Request) -> Response:
    return await _change_prices(request, model, lambda _: None)


async def _change_prices(request: Request, model: str, change: Callable[[Prices | None], Prices | None]) -> Response:
    caller, catalogue = Caller.of(request), store_of(request).catalogue
    name = (await _model(request, model)).name
    before, after = await asyncio.to_thread(catalogue.change_prices, name, change)
    await caller.gateway.directory.refresh()
    subject = f"the prices of {name}"
    removed = before and not after
    action = f"Removed {subject}" if removed else describe_change(subject, _fields_of(before), _fields_of(after))
    return await audited_response(request, action, after)


def _fields_of(prices: Prices | None) -> dict[str, Any]:
    return asdict(prices) if prices else {}


async def _model(request: Request, name: str) -> Model:
    """A removed model still has controls and prices while it finishes its batches."""
    caller = Caller.of(request)
    return await caller.gateway.directory.model(name, caller.key, removed_too=True)

"""Every account's webhook endpoints and deliveries."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from msgspec import UNSET, Struct, UnsetType

from slackwater.app.admin.support import Before, Id, Limit, Text, admin_spec, audited_response, store_of
from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, json_response
from slackwater.core.addresses import redact_url
from slackwater.protocol.admin import NewAccountEndpoint, Rotation
from slackwater.protocol.common.field_errors import field_error
from slackwater.store.accounts.audit import quoted
from slackwater.store.types import Endpoint
from slackwater.store.webhooks.delivery_log import DeliveryRecord, Filter

router = APIRouter(prefix="/webhooks")


class AccountEndpoint(Struct):
    id: str
    account: str
    name: str
    url: str
    """The URL without its user, password and query."""
    event_types: list[str]
    created_at: float
    signing_secret: str | UnsetType = UNSET
    """Present only when the endpoint is created or its secret is rotated."""


@router.get("/endpoints", openapi_extra=admin_spec(list[AccountEndpoint]))
def list_all_endpoints(request: Request) -> Response:
    store = store_of(request)
    endpoints, names = store.endpoints.list(None), store.accounts.names()
    return json_response([_endpoint_object(endpoint, names) for endpoint in endpoints])


@router.post("/endpoints", openapi_extra=admin_spec(AccountEndpoint, NewAccountEndpoint))
async def create_account_endpoint(request: Request) -> Response:
    """Create an endpoint for an account. It comes from an operator, so it may have a private address."""
    store, new = store_of(request), await read_body(request, NewAccountEndpoint)
    names = await asyncio.to_thread(store.accounts.names)
    if not (account := next((id for id, name in names.items() if name == new.account), None)):
        raise field_error(("account",), "is not the name of an account; make a key for it first")
    owner = replace(Caller.of(request).key, account=account)
    created = await asyncio.to_thread(
        store.endpoints.create, owner, new.url, name=new.name, event_types=new.event_types
    )
    shown = _endpoint_object(created, names, created.secret)
    return await audited_response(request, f"Created {_described(shown)}", shown)


@router.delete("/endpoints/{endpoint_id}", openapi_extra=admin_spec(None))
async def delete_account_endpoint(endpoint_id: Id, request: Request) -> Response:
    endpoint = await _find_endpoint(request, endpoint_id)
    await asyncio.to_thread(store_of(request).endpoints.delete, None, endpoint.id)
    return await audited_response(request, f"Deleted {_described(endpoint)}", None)


@router.post("/endpoints/{endpoint_id}/rotate", openapi_extra=admin_spec(AccountEndpoint, Rotation))
async def rotate_secret(endpoint_id: Id, request: Request) -> Response:
    store, rotation = store_of(request), await read_body(request, Rotation)
    rotate = store.endpoints.rotate_secret
    endpoint = await asyncio.to_thread(rotate, None, endpoint_id, keep_old=rotation.keep_old is not False)
    shown = _endpoint_object(endpoint, await asyncio.to_thread(store.accounts.names), endpoint.secret)
    return await audited_response(request, f"Rotated the secret of {_described(shown)}", shown)


@router.post("/endpoints/{endpoint_id}/test", openapi_extra=admin_spec(None))
async def send_test(endpoint_id: Id, request: Request) -> Response:
    """Send a `slackwater.webhook.test` event. It is tried once, and is listed among the deliveries."""
    endpoint = await _find_endpoint(request, endpoint_id)
    await asyncio.to_thread(store_of(request).delivery_log.send_test, endpoint.id)
    return await audited_response(request, f"Queued a test event for {_described(endpoint)}", None)


@router.get("/deliveries", openapi_extra=admin_spec(list[DeliveryRecord]))
def list_deliveries(
    request: Request, state: Filter | None = None, batch: Text = "", limit: Limit = 50, before: Before = None
) -> Response:
    """Newest first, each with all its attempts."""
    return json_response(store_of(request).delivery_log.list(limit, before=before, state=state, batch=batch or None))


@router.post("/deliveries/{delivery_id}/redeliver", openapi_extra=admin_spec(None))
async def redeliver(delivery_id: Annotated[int, Path(ge=1, lt=2**63)], request: Request) -> Response:
    """Send the delivery again now, with the same `webhook-id` and body."""
    webhook_id = await asyncio.to_thread(store_of(request).delivery_log.redeliver, delivery_id)
    return await audited_response(request, f"Queued the webhook {webhook_id} to be sent again", None)


async def _find_endpoint(request: Request, endpoint_id: str) -> AccountEndpoint:
    store = store_of(request)
    return await asyncio.to_thread(
        lambda: _endpoint_object(store.endpoints.get(None, endpoint_id), store.accounts.names())
    )


def _described(endpoint: AccountEndpoint) -> str:
    return f"the endpoint {quoted(endpoint.name)} ({endpoint.id}) of {endpoint.account}"


def _endpoint_object(endpoint: Endpoint, names: dict[str, str], secret: str | UnsetType = UNSET) -> AccountEndpoint:
    url, types = redact_url(endpoint.url), [kind.value for kind in endpoint.event_types]
    return AccountEndpoint(endpoint.id, names[endpoint.account], endpoint.name, url, types, endpoint.created_at, secret)

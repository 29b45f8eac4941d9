"""An account's webhook endpoints and its default signing secret."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from slackwater.app.exchange import Caller, json_response, read_json
from slackwater.app.openapi import described
from slackwater.core.events import BATCH_EVENTS
from slackwater.protocol.endpoints import DeletedEndpoint, EndpointList, NewEndpoint, WebhookEndpoint, WebhookSecret
from slackwater.protocol.errors import OpenAIErrorBody
from slackwater.protocol.reading import refusal
from slackwater.protocol.schema import validate
from slackwater.store.types import Endpoint

router = APIRouter(prefix="/v1", tags=["Webhooks"])

_NO_STORE = {"cache-control": "no-store"}


@router.post(
    "/webhook_endpoints",
    openapi_extra=described(
        WebhookEndpoint,
        OpenAIErrorBody,
        body=NewEndpoint,
        examples={"all": {"name": "jobs", "url": "https://example.com/hooks", "event_types": list(BATCH_EVENTS)}},
    ),
)
async def create_endpoint(request: Request) -> Response:
    caller = Caller.of(request)
    new = await read_json(request, lambda value: validate(NewEndpoint, value))
    caller.gateway.guard.check(new.url, trusted=caller.key.admin, param="url")
    endpoint = await asyncio.to_thread(
        caller.gateway.store.endpoints.create, caller.key, new.url, name=new.name, event_types=new.event_types
    )
    shown = _shown(endpoint)
    shown.signing_secret = endpoint.secret
    return json_response(shown, headers=_NO_STORE)


@router.get("/webhook_endpoints", openapi_extra=described(EndpointList, OpenAIErrorBody))
def list_endpoints(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    caller = Caller.of(request)
    endpoints = caller.gateway.store.endpoints.list(caller.key.account)
    if after is not None:
        ids = [endpoint.id for endpoint in endpoints]
        if after not in ids:
            raise refusal(("after",), "is not the id of an endpoint; start again from the first page")
        endpoints = endpoints[ids.index(after) + 1 :]
    page = [_shown(endpoint) for endpoint in endpoints[:limit]]
    first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
    return json_response(EndpointList(page, first_id, last_id, len(endpoints) > limit))


@router.get("/webhook_endpoints/{endpoint_id}", openapi_extra=described(WebhookEndpoint, OpenAIErrorBody))
def get_endpoint(endpoint_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(_shown(caller.gateway.store.endpoints.get(caller.key.account, endpoint_id)))


@router.delete("/webhook_endpoints/{endpoint_id}", openapi_extra=described(DeletedEndpoint, OpenAIErrorBody))
def delete_endpoint(endpoint_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    caller.gateway.store.endpoints.delete(caller.key.account, endpoint_id)
    return json_response(DeletedEndpoint(endpoint_id))


@router.get("/webhook_secret", openapi_extra=described(WebhookSecret, OpenAIErrorBody))
def get_default_secret(request: Request) -> Response:
    """The secret that signs deliveries to a submit's `webhook_url` when the submit gave no `webhook_secret`."""
    caller = Caller.of(request)
    return json_response(WebhookSecret(caller.gateway.store.keys.webhook_secret(caller.key.account)), headers=_NO_STORE)


def _shown(endpoint: Endpoint) -> WebhookEndpoint:
    return WebhookEndpoint(
        id=endpoint.id,
        name=endpoint.name,
        url=endpoint.url,
        event_types=list(endpoint.event_types),
        created_at=int(endpoint.created_at),
        signing_secret_hint=f"whsec_...{endpoint.secret[-4:]}",
    )

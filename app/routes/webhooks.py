"""An account's webhook endpoints and its default signing secret."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import UNSET

from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.errors import Kind, RequestError
from slackwater.core.events import BATCH_EVENTS, ENDPOINT_EVENTS
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.openai.pagination import page_of
from slackwater.protocol.openai.webhook_endpoints import (
    DeletedEndpoint,
    EndpointList,
    EndpointPatch,
    EndpointTest,
    EventTypes,
    NewEndpoint,
    SecretRotation,
    TestResult,
    WebhookEndpoint,
    WebhookSecret,
)
from slackwater.store.types import Endpoint

router = APIRouter(prefix="/v1", tags=["Webhooks"])

_POLL_S, _GRACE_S = 0.1, 5.0
_NO_STORE = {"cache-control": "no-store"}


@router.post(
    "/webhook_endpoints",
    openapi_extra=route_spec(
        WebhookEndpoint,
        OpenAIErrorBody,
        body=NewEndpoint,
        examples={"all": {"name": "jobs", "url": "https://example.com/hooks", "event_types": list(BATCH_EVENTS)}},
    ),
)
async def create_endpoint(request: Request) -> Response:
    caller = Caller.of(request)
    new = await read_body(request, NewEndpoint)
    caller.gateway.guard.check(new.url, trusted=caller.key.admin, param="url")
    endpoint = await caller.query(
        caller.gateway.store.endpoints.create, caller.key, new.url, name=new.name, event_types=new.event_types
    )
    return _with_secret(endpoint)


@router.get("/webhook_endpoints", openapi_extra=route_spec(EndpointList, OpenAIErrorBody))
@threaded
def list_endpoints(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    caller = Caller.of(request)
    endpoints = caller.gateway.store.endpoints.list(caller.key.account)
    if after is not None:
        ids = [endpoint.id for endpoint in endpoints]
        if after not in ids:
            raise field_error(("after",), "is not the id of an endpoint; start again from the first page")
        endpoints = endpoints[ids.index(after) + 1 :]
    return json_response(
        page_of([_endpoint_object(endpoint) for endpoint in endpoints[:limit]], len(endpoints) > limit)
    )


@router.get("/webhook_endpoints/{endpoint_id}", openapi_extra=route_spec(WebhookEndpoint, OpenAIErrorBody))
@threaded
def get_endpoint(endpoint_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(_endpoint_object(caller.gateway.store.endpoints.get(caller.key.account, endpoint_id)))


@router.post(
    "/webhook_endpoints/{endpoint_id}", openapi_extra=route_spec(WebhookEndpoint, OpenAIErrorBody, body=EndpointPatch)
)
async def update_endpoint(endpoint_id: str, request: Request) -> Response:
    caller, patch = Caller.of(request), await read_body(request, EndpointPatch)
    if patch.url is not None:
        caller.gateway.guard.check(patch.url, trusted=caller.key.admin, param="url")
    update = caller.gateway.store.endpoints.update
    return json_response(_endpoint_object(await caller.query(update, caller.key, endpoint_id, **patch.model_dump())))


@router.post(
    "/webhook_endpoints/{endpoint_id}/rotate_secret",
    openapi_extra=route_spec(WebhookEndpoint, OpenAIErrorBody, body=SecretRotation),
)
async def rotate_endpoint_secret(endpoint_id: str, request: Request) -> Response:
    caller, rotation = (
        Caller.of(request),
        await read_body(request, SecretRotation, optional=True),
    )
    rotate, keep_old = caller.gateway.store.endpoints.rotate_secret, bool(rotation.keep_old_secret_active_for_24_hours)
    return _with_secret(await caller.query(rotate, caller.key.account, endpoint_id, keep_old=keep_old))


@router.post(
    "/webhook_endpoints/{endpoint_id}/test", openapi_extra=route_spec(TestResult, OpenAIErrorBody, body=EndpointTest)
)
async def test_endpoint(endpoint_id: str, request: Request) -> Response:
    """Send one sample event through the usual delivery path, and wait for the receiver's status code."""
    caller, test = Caller.of(request), await read_body(request, EndpointTest)
    if test.event_type not in ENDPOINT_EVENTS:
        raise field_error(("event_type",), f"must be one of {', '.join(ENDPOINT_EVENTS)}")
    store, account = caller.gateway.store, caller.key.account
    batch_id = await caller.query(
        lambda: store.delivery_log.send_test(store.endpoints.get(account, endpoint_id).id, test.event_type)
    )
    for _ in range(int((caller.gateway.settings.webhook_timeout_s + _GRACE_S) / _POLL_S)):
        await asyncio.sleep(_POLL_S)
        if outcome := (await caller.query(store.outbox.deliveries, account, batch_id))[0].last_outcome:
            if not outcome.startswith("HTTP "):
                raise RequestError(
                    Kind.INVALID_REQUEST, f"The test did not reach the endpoint ({outcome}); check its URL."
                )
            return json_response(TestResult(endpoint_id, test.event_type, int(outcome.removeprefix("HTTP "))))
    raise RequestError(Kind.UNAVAILABLE, "The test has not been sent yet; check that a tasks process is running.")


@router.get("/webhook_event_types", openapi_extra=route_spec(EventTypes, OpenAIErrorBody))
def list_event_types() -> Response:
    return json_response(EventTypes(list(ENDPOINT_EVENTS)))


@router.delete("/webhook_endpoints/{endpoint_id}", openapi_extra=route_spec(DeletedEndpoint, OpenAIErrorBody))
@threaded
def delete_endpoint(endpoint_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    caller.gateway.store.endpoints.delete(caller.key.account, endpoint_id)
    return json_response(DeletedEndpoint(endpoint_id))


@router.get("/webhook_secret", openapi_extra=route_spec(WebhookSecret, OpenAIErrorBody))
@threaded
def get_default_secret(request: Request) -> Response:
    """The secret that signs deliveries to a submit's `webhook_url` when the submit gave no `webhook_secret`."""
    caller = Caller.of(request)
    return json_response(WebhookSecret(caller.gateway.store.keys.webhook_secret(caller.key.account)), headers=_NO_STORE)


def _with_secret(endpoint: Endpoint) -> Response:
    body = _endpoint_object(endpoint)
    body.signing_secret = endpoint.secret
    return json_response(body, headers=_NO_STORE)


def _endpoint_object(endpoint: Endpoint) -> WebhookEndpoint:
    return WebhookEndpoint(
        id=endpoint.id,
        name=endpoint.name,
        url=endpoint.url,
        event_types=list(endpoint.event_types),
        created_at=int(endpoint.created_at),
        signing_secret_hint=f"whsec_...{endpoint.secret[-4:]}",
        updated_at=int(endpoint.updated_at) if endpoint.updated_at else UNSET,
    )

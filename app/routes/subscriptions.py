"""Cloudflare's event subscriptions, and pulling from their queues."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import UNSET

from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.addresses import redact_url
from slackwater.core.events import EventType
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.events import encode_event
from slackwater.protocol.workers_ai.run import Envelope
from slackwater.protocol.workers_ai.subscriptions import (
    EVENT_PREFIX,
    QUEUE_ID,
    Ack,
    Acked,
    Pull,
    Pulled,
    PulledMessage,
    ShownDestination,
    ShownSource,
    SubscriptionFields,
    SubscriptionObject,
)
from slackwater.store.types import Subscription

router = APIRouter(prefix="/client/v4/accounts/{account_id}", tags=["Events"])

_ALL = "/event_subscriptions/subscriptions"
_ONE = _ALL + "/{subscription_id}"
_Queue = Annotated[str, Path(pattern=QUEUE_ID)]


@router.post(_ALL, openapi_extra=route_spec(Envelope[SubscriptionObject], ErrorEnvelope, body=SubscriptionFields))
async def create_subscription(request: Request) -> Response:
    return await _save(request, Subscription(name="", event_types=(), model=None, queue="", enabled=True))


@router.patch(_ONE, openapi_extra=route_spec(Envelope[SubscriptionObject], ErrorEnvelope, body=SubscriptionFields))
async def update_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return await _save(
        request, await caller.query(caller.gateway.store.subscriptions.get, caller.key.account, subscription_id)
    )


async def _save(request: Request, subscription: Subscription) -> Response:
    caller, fields = Caller.of(request), await read_body(request, SubscriptionFields)
    if fields.name is not None:
        subscription = replace(subscription, name=fields.name)
    if fields.enabled is not None:
        subscription = replace(subscription, enabled=fields.enabled)
    if fields.source:
        subscription = replace(subscription, model=fields.source.model_name)
    if fields.events:
        subscription = replace(
            subscription, event_types=tuple(EventType(EVENT_PREFIX + name) for name in dict.fromkeys(fields.events))
        )
    if destination := fields.destination:
        if bool(destination.url) != bool(destination.token):
            raise field_error(("destination",), "needs both `url` and `token` to push, or neither to be pulled")
        subscription = replace(
            subscription, queue=destination.queue_id, url=destination.url or "", token=destination.token or ""
        )
    if not (subscription.queue and subscription.event_types):
        raise field_error(("events" if subscription.queue else "destination",), "is missing; send it")
    if subscription.url:
        caller.gateway.guard.check(subscription.url, trusted=caller.key.admin, param="destination.url")
    return json_response(
        Envelope(
            _subscription_object(await caller.query(caller.gateway.store.subscriptions.save, caller.key, subscription))
        )
    )


@router.get(_ALL, openapi_extra=route_spec(Envelope[list[SubscriptionObject]], ErrorEnvelope))
@threaded
def list_subscriptions(
    request: Request,
    page: Annotated[int, Query(ge=1, le=1_000_000)] = 1,
    per_page: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    """Oldest first. A page past the last is empty."""
    caller = Caller.of(request)
    found = caller.gateway.store.subscriptions.list(caller.key.account)[(page - 1) * per_page : page * per_page]
    return json_response(Envelope([_subscription_object(each) for each in found]))


@router.get(_ONE, openapi_extra=route_spec(Envelope[SubscriptionObject], ErrorEnvelope))
@threaded
def get_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(
        Envelope(_subscription_object(caller.gateway.store.subscriptions.get(caller.key.account, subscription_id)))
    )


@router.delete(_ONE, openapi_extra=route_spec(Envelope[SubscriptionObject], ErrorEnvelope))
@threaded
def delete_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(
        Envelope(_subscription_object(caller.gateway.store.subscriptions.delete(caller.key.account, subscription_id)))
    )


@router.post("/queues/{queue_id}/messages/pull", openapi_extra=route_spec(Envelope[Pulled], ErrorEnvelope, body=Pull))
async def pull_messages(queue_id: _Queue, request: Request) -> Response:
    """Returns at once, without long polling. A message that is not acknowledged in time is delivered again."""
    caller, body = Caller.of(request), await read_body(request, Pull, optional=True)
    limits = int(body.batch_size or 5), (body.visibility_timeout_ms or body.visibility_timeout or 30_000) / 1000
    pulled, backlog = await caller.query(caller.gateway.store.subscriptions.pull, caller.key.account, queue_id, *limits)
    messages = [
        PulledMessage(
            id,
            encode_event(event, subscription).decode(),
            attempts,
            int(1000 * event.created_at),
            lease,
            {"CF-Content-Type": "text"},
        )
        for id, lease, attempts, event, subscription in pulled
    ]
    return json_response(Envelope(Pulled(backlog, messages)))


@router.post("/queues/{queue_id}/messages/ack", openapi_extra=route_spec(Envelope[Acked], ErrorEnvelope, body=Ack))
async def acknowledge_messages(queue_id: _Queue, request: Request) -> Response:
    caller, body = Caller.of(request), await read_body(request, Ack)
    delays_s: dict[str, float | None] = {each.lease_id: each.delay_seconds or 0.0 for each in body.retries or ()}
    delays_s |= dict.fromkeys(each.lease_id for each in body.acks or ())
    settled = await caller.query(caller.gateway.store.subscriptions.settle, caller.key.account, queue_id, delays_s)
    acked = sum(delays_s[lease] is None for lease in settled)
    warnings = dict.fromkeys(delays_s.keys() - settled, "No message in this queue has this lease.")
    return json_response(Envelope(Acked(acked, len(settled) - acked, warnings)))


def _subscription_object(each: Subscription) -> SubscriptionObject:
    return SubscriptionObject(
        id=each.id,
        name=each.name,
        enabled=each.enabled,
        source=ShownSource("workersAi.model", each.model),
        destination=ShownDestination("queues.queue", each.queue, redact_url(each.url) if each.url else UNSET),
        events=[kind.removeprefix(EVENT_PREFIX) for kind in each.event_types],
        created_at=datetime.fromtimestamp(each.created_at, UTC),
        modified_at=datetime.fromtimestamp(each.updated_at, UTC),
    )

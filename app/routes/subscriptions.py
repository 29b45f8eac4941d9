"""Cloudflare's event subscriptions, and pulling from their queues."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import UNSET

from slackwater.app.exchange import Caller, json_response, read_json
from slackwater.app.openapi import described
from slackwater.core.addresses import shown_url
from slackwater.core.events import EventType
from slackwater.protocol.errors import ErrorEnvelope
from slackwater.protocol.events import encode_event
from slackwater.protocol.reading import refusal
from slackwater.protocol.schema import validate
from slackwater.protocol.subscriptions import (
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
from slackwater.protocol.workers_ai import Envelope
from slackwater.store.types import Subscription

router = APIRouter(prefix="/client/v4/accounts/{account_id}", tags=["Events"])

_ALL = "/event_subscriptions/subscriptions"
_ONE = _ALL + "/{subscription_id}"
_Queue = Annotated[str, Path(pattern=QUEUE_ID)]


@router.post(_ALL, openapi_extra=described(Envelope[SubscriptionObject], ErrorEnvelope, body=SubscriptionFields))
async def create_subscription(request: Request) -> Response:
    return await _save(request, Subscription(name="", event_types=(), model=None, queue="", enabled=True))


@router.patch(_ONE, openapi_extra=described(Envelope[SubscriptionObject], ErrorEnvelope, body=SubscriptionFields))
async def update_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return await _save(
        request, await asyncio.to_thread(caller.gateway.store.subscriptions.get, caller.key.account, subscription_id)
    )


async def _save(request: Request, wanted: Subscription) -> Response:
    caller, fields = Caller.of(request), await read_json(request, lambda value: validate(SubscriptionFields, value))
    if fields.name is not None:
        wanted = replace(wanted, name=fields.name)
    if fields.enabled is not None:
        wanted = replace(wanted, enabled=fields.enabled)
    if fields.source:
        wanted = replace(wanted, model=fields.source.model_name)
    if fields.events:
        wanted = replace(
            wanted, event_types=tuple(EventType(EVENT_PREFIX + name) for name in dict.fromkeys(fields.events))
        )
    if place := fields.destination:
        if bool(place.url) != bool(place.token):
            raise refusal(("destination",), "needs both `url` and `token` to push, or neither to be pulled")
        wanted = replace(wanted, queue=place.queue_id, url=place.url or "", token=place.token or "")
    if not (wanted.queue and wanted.event_types):
        raise refusal(("events" if wanted.queue else "destination",), "is missing; send it")
    if wanted.url:
        caller.gateway.guard.check(wanted.url, trusted=caller.key.admin, param="destination.url")
    return json_response(
        Envelope(_shown(await asyncio.to_thread(caller.gateway.store.subscriptions.save, caller.key, wanted)))
    )


@router.get(_ALL, openapi_extra=described(Envelope[list[SubscriptionObject]], ErrorEnvelope))
def list_subscriptions(
    request: Request,
    page: Annotated[int, Query(ge=1, le=1_000_000)] = 1,
    per_page: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    """Oldest first. A page past the last is empty."""
    caller = Caller.of(request)
    found = caller.gateway.store.subscriptions.list(caller.key.account)[(page - 1) * per_page : page * per_page]
    return json_response(Envelope([_shown(each) for each in found]))


@router.get(_ONE, openapi_extra=described(Envelope[SubscriptionObject], ErrorEnvelope))
def get_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(Envelope(_shown(caller.gateway.store.subscriptions.get(caller.key.account, subscription_id))))


@router.delete(_ONE, openapi_extra=described(Envelope[SubscriptionObject], ErrorEnvelope))
def delete_subscription(subscription_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(
        Envelope(_shown(caller.gateway.store.subscriptions.delete(caller.key.account, subscription_id)))
    )


@router.post("/queues/{queue_id}/messages/pull", openapi_extra=described(Envelope[Pulled], ErrorEnvelope, body=Pull))
async def pull_messages(queue_id: _Queue, request: Request) -> Response:
    """It answers at once. A message that is not acknowledged in time comes again."""
    caller, asked = Caller.of(request), await read_json(request, lambda value: validate(Pull, value), optional=True)
    limits = int(asked.batch_size or 5), (asked.visibility_timeout_ms or asked.visibility_timeout or 30_000) / 1000
    pulled, backlog = await asyncio.to_thread(
        caller.gateway.store.subscriptions.pull, caller.key.account, queue_id, *limits
    )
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


@router.post("/queues/{queue_id}/messages/ack", openapi_extra=described(Envelope[Acked], ErrorEnvelope, body=Ack))
async def acknowledge_messages(queue_id: _Queue, request: Request) -> Response:
    caller, asked = Caller.of(request), await read_json(request, lambda value: validate(Ack, value))
    delays_s: dict[str, float | None] = {each.lease_id: each.delay_seconds or 0.0 for each in asked.retries or ()}
    delays_s |= dict.fromkeys(each.lease_id for each in asked.acks or ())
    settled = await asyncio.to_thread(caller.gateway.store.subscriptions.settle, caller.key.account, queue_id, delays_s)
    acked = sum(delays_s[lease] is None for lease in settled)
    warnings = dict.fromkeys(delays_s.keys() - settled, "No message in this queue has this lease.")
    return json_response(Envelope(Acked(acked, len(settled) - acked, warnings)))


def _shown(each: Subscription) -> SubscriptionObject:
    return SubscriptionObject(
        id=each.id,
        name=each.name,
        enabled=each.enabled,
        source=ShownSource("workersAi.model", each.model),
        destination=ShownDestination("queues.queue", each.queue, shown_url(each.url) if each.url else UNSET),
        events=[kind.removeprefix(EVENT_PREFIX) for kind in each.event_types],
        created_at=datetime.fromtimestamp(each.created_at, UTC),
        modified_at=datetime.fromtimestamp(each.updated_at, UTC),
    )

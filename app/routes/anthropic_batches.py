"""Anthropic's Message Batches."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from slackwater.app.batches.pacing import Pause
from slackwater.app.batches.results import budget_warning, rendered
from slackwater.app.bodies import RequestBody, read_body
from slackwater.app.directory import choose_model
from slackwater.app.http_io import Caller, chunked_response, idempotency_of, json_response, threaded
from slackwater.app.openapi import parameter, route_spec
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.logs import request_log
from slackwater.core.requests import Request as ModelRequest
from slackwater.core.results import PoolingOutput
from slackwater.protocol.anthropic.batches import (
    API,
    ID_PREFIX,
    DeletedMessageBatch,
    MessageBatchCounts,
    MessageBatchObject,
    NewMessageBatch,
    ParsedMessageBatch,
    parse_batch,
    parse_item,
    result_line,
)
from slackwater.protocol.anthropic.errors import AnthropicErrorBody
from slackwater.protocol.anthropic.objects import CursorPage, cursor_page
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.schedule import PriorityPatch
from slackwater.protocol.openai.ids import batch_id_of, openai_id
from slackwater.protocol.workers_ai.batches import moment
from slackwater.store import StoreUnavailable
from slackwater.store.queue.batches import CANCELLED, EXPIRED
from slackwater.store.reporting.outlook import Outlook
from slackwater.store.types import Batch, EndReason, Model, NewItem, OpenAIOrigin, Result, Webhook

router = APIRouter(prefix="/v1/messages/batches", tags=["Anthropic"])

_JSONL = "application/x-jsonl"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")


@router.post(
    "",
    openapi_extra=route_spec(
        MessageBatchObject,
        AnthropicErrorBody,
        body=NewMessageBatch,
        parameters=[parameter("Idempotency-Key", "header", "string", "A repeated submit gets the first batch again.")],
    ),
)
async def create_message_batch(request: Request) -> Response:
    """The batch is stored before the answer. A request that is not valid gets an `errored` result."""
    caller = Caller.of(request)
    settings = caller.gateway.settings
    body = await RequestBody.read(request, settings.max_body_mb, queued=True)
    async with body.turn():
        parsed = await body.parse(lambda chunks, pause: parse_batch(chunks, settings, pause))
        if not parsed.models.keys() <= caller.gateway.directory.models_for(caller.key).keys():
            await caller.gateway.directory.refresh()
        batch = await body.store(lambda pause: _submit(request, parsed, body, pause))
    request_log.info("queued", extra={"fields": {"batch": batch.id, "model": batch.model, "items": batch.total}})
    try:
        (created,) = await caller.query(_with_outlooks, request, [batch])
    except StoreUnavailable:  # The batch is stored, so its submit must succeed.
        created = _batch_object(request, batch, Outlook())
    created.warning = budget_warning(caller.key) or created.warning
    return json_response(created)


def _submit(request: Request, parsed: ParsedMessageBatch, body: RequestBody, pause: Pause) -> Batch:
    caller, trace = Caller.of(request), trace_headers(request.headers)
    gateway, catalogue = caller.gateway, caller.gateway.directory.models
    name, model = _only_model(caller, catalogue, parsed.models)
    webhook = None
    if parsed.webhook_url is not None:
        gateway.guard.check(parsed.webhook_url, trusted=caller.key.admin)
        webhook = Webhook(parsed.webhook_url, parsed.webhook_secret)

    def admitted(params: dict[str, Any]) -> ModelRequest:
        item = parse_item(params)
        choose_model(catalogue, item.model, caller.key)
        unchecked = item.request_for(model.capabilities, model.context_length)
        try:
            return gateway.admission.admit(caller.key.account, item.model, model, unchecked, trace)
        except RequestError as error:
            raise item.reworded(error) from None

    def items() -> Iterator[NewItem]:
        for custom_id, params in parsed.items():
            try:
                yield NewItem(admitted(params), custom_id)
            except RequestError as error:
                if error.failure.kind is Kind.UNAVAILABLE:  # The gateway is at fault, and not the item.
                    raise
                yield NewItem(error.failure, custom_id)
            pause()

    idempotency = idempotency_of(request, body.paced_chunks(pause))
    body.chunks.clear()
    return gateway.store.ingest.submit(
        caller.key,
        model.name,
        items(),
        requested_model=name,
        idempotency=idempotency,
        webhook=webhook,
        pause=pause,
        reserve_bytes=gateway.settings.min_free_mb * MB,
        origin=OpenAIOrigin(API, b""),
        schedule=parsed.schedule,
    )


def _only_model(caller: Caller, catalogue: Mapping[str, Model], named: Mapping[str, int]) -> tuple[str, Model]:
    """A batch lies in one model's queue. An item whose model the key cannot use fails alone, unless all do."""
    allowed = caller.gateway.directory.models_for(caller.key)
    first, *others = [name for name in named if name in allowed and name in catalogue] or [next(iter(named))]
    model = choose_model(catalogue, first, caller.key)
    if model.capabilities.task != "generate":
        raise field_error(("requests", named[first], "params", "model"), "does not generate text; use another model")
    for name in others:
        if catalogue[name].name != model.name or model.adapter(name) != model.adapter(first):
            problem = f"is `{printable(name)}`, but item {named[first]} has `{printable(first)}`"
            raise field_error(("requests", named[name], "params", "model"), f"{problem}; send one batch for each model")
    return first, model


@router.get("", openapi_extra=route_spec(CursorPage[MessageBatchObject], AnthropicErrorBody))
@threaded
def list_message_batches(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    after_id: str | None = None,
    before_id: str | None = None,
) -> Response:
    """Newest first."""
    caller = Caller.of(request)
    after, before = (None if each is None else _find(caller, each).id for each in (after_id, before_id))
    found = caller.gateway.store.batches.list(caller.key.account, limit=limit + 1, after=after, before=before, api=API)
    page = found[-limit:] if before else found[:limit]
    return json_response(cursor_page(_with_outlooks(request, page), len(found) > limit))


@router.get("/{batch_id}", openapi_extra=route_spec(MessageBatchObject, AnthropicErrorBody))
@threaded
def get_message_batch(batch_id: str, request: Request) -> Response:
    return json_response(_with_outlooks(request, [_find(Caller.of(request), batch_id)])[0])


@router.patch("/{batch_id}", openapi_extra=route_spec(MessageBatchObject, AnthropicErrorBody, body=PriorityPatch))
async def change_message_batch(batch_id: str, request: Request) -> Response:
    """Changes the priority of a batch that has not ended. Anthropic has no such route."""
    caller, patch = Caller.of(request), await read_body(request, PriorityPatch)

    def change() -> MessageBatchObject:
        batches = caller.gateway.store.batches
        changed = batches.set_priority(caller.key.account, _find(caller, batch_id).id, patch.priority)
        return _with_outlooks(request, [changed])[0]

    return json_response(await caller.query(change))


@router.post("/{batch_id}/cancel", openapi_extra=route_spec(MessageBatchObject, AnthropicErrorBody))
@threaded
def cancel_message_batch(batch_id: str, request: Request) -> Response:
    """Finished requests keep their results. A batch that had ended stays as it is.

    The response says `canceling`, as Anthropic's does, although the batch has already ended.
    """
    caller = Caller.of(request)
    before = _find(caller, batch_id)
    body = _batch_object(request, caller.gateway.store.batches.cancel(caller.key.account, before.id), Outlook())
    if before.ended_at is None and body.cancel_initiated_at:
        body.processing_status, body.ended_at, body.results_url = "canceling", None, None
    return json_response(body)


@router.delete("/{batch_id}", openapi_extra=route_spec(DeletedMessageBatch, AnthropicErrorBody))
@threaded
def delete_message_batch(batch_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    if (batch := _find(caller, batch_id)).ended_at is None:
        raise RequestError(Kind.INVALID_REQUEST, "The batch has not ended, so it cannot be deleted; cancel it first.")
    caller.gateway.store.batches.delete(caller.key.account, batch.id)
    return json_response(DeletedMessageBatch(batch_id, batch_id))


@router.get("/{batch_id}/results", response_class=Response, responses={200: {"content": {_JSONL: {}}}})
async def read_message_batch_results(batch_id: str, request: Request) -> Response:
    """One line for each request, in the order of the submit."""
    caller = Caller.of(request)
    if (batch := await caller.query(_find, caller, batch_id)).ended_at is None:
        raise RequestError(Kind.INVALID_REQUEST, "The batch has not ended; wait until it has a `results_url`.")

    def line(result: Result) -> list[bytes]:
        assert not isinstance(result.outcome, PoolingOutput), "its request was a chat"
        head = f"{batch.id}-{result.index}", batch.requested_model, result.external_reference
        if isinstance(result.outcome, Failure) and result.outcome in (CANCELLED, EXPIRED):
            return [result_line(*head, "expired" if result.outcome == EXPIRED else "canceled")]
        return [result_line(*head, result.outcome)]

    pages = caller.gateway.store.batches.pages_in_order(batch.account, batch.id)
    return await chunked_response(caller, rendered(pages, line), _JSONL)


def _find(caller: Caller, batch_id: str) -> Batch:
    if batch := caller.gateway.store.batches.find_by_api(API, caller.key.account, batch_id_of(ID_PREFIX, batch_id)):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No message batch has this id; list the batches to see theirs.")


def _with_outlooks(request: Request, batches: Sequence[Batch]) -> list[MessageBatchObject]:
    outlooks = Caller.of(request).gateway.store.outlook.of(batches)
    return [_batch_object(request, batch, outlooks[batch.id]) for batch in batches]


def _batch_object(request: Request, batch: Batch, outlook: Outlook) -> MessageBatchObject:
    batch_id, ended = openai_id(ID_PREFIX, batch.id), batch.ended_at is not None
    expired = batch.cancelled if batch.ending is EndReason.EXPIRED else 0
    # Behind a proxy the client's scheme, host and path prefix are not known. The SDKs put their base URL before a path.
    origin = "" if any(name in request.headers for name in _PROXY_HEADERS) else str(request.base_url).rstrip("/")
    return MessageBatchObject(
        id=batch_id,
        processing_status="ended" if ended else "in_progress",
        request_counts=MessageBatchCounts(
            batch.pending, batch.succeeded, batch.failed, batch.cancelled - expired, expired
        ),
        created_at=datetime.fromtimestamp(batch.created_at, UTC),
        expires_at=moment(batch.deadline),
        ended_at=moment(batch.ended_at),
        cancel_initiated_at=moment(batch.ended_at) if batch.ending is EndReason.CANCELLED else None,
        archived_at=None,
        results_url=f"{origin}{router.prefix}/{batch_id}/results" if ended else None,
        priority=batch.priority,
        not_before=moment(batch.not_before),
        hold=outlook.hold,
        seconds_left=outlook.seconds_left,
        warning=outlook.warning,
    )

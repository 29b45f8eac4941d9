"""OpenAI's Responses API. A background response is a batch of one."""

from dataclasses import replace

import msgspec
from fastapi import APIRouter, Request, Response

from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, DeltaResponse, idempotency_of, json_response, request_options, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.errors import Kind, RequestError
from slackwater.core.records import request_record
from slackwater.core.requests import GenerateRequest
from slackwater.core.requests import Request as ModelRequest
from slackwater.core.results import PoolingOutput
from slackwater.core.schedule import Schedule
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.common.generation import ChatFields
from slackwater.protocol.common.limits import MB
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.openai.ids import batch_id_of
from slackwater.protocol.openai.response_objects import (
    DeletedResponse,
    ResponseEventWriter,
    ResponseObject,
    response_object,
)
from slackwater.protocol.openai.responses import ResponseRequest, parse_response
from slackwater.store import Store
from slackwater.store.types import Batch, BatchStatus, NewItem, OpenAIOrigin

router = APIRouter(prefix="/v1/responses", tags=["OpenAI"])


@router.post(
    "",
    openapi_extra=route_spec(
        ResponseObject,
        OpenAIErrorBody,
        body=ResponseRequest,
        examples={"queued": {"model": "MODEL", "input": "Name a fruit.", "background": True}},
    ),
)
async def create_response(request: Request) -> Response:
    caller, parsed = Caller.of(request), await read_json(request, parse_response)
    gateway, options, model = (
        caller.gateway,
        request_options(request, parsed.request_options),
        await caller.model(parsed.model),
    )
    trace = trace_headers(request.headers)
    admitted = await gateway.admission.admit_async(caller.key.account, parsed.model, model, parsed.request, trace)
    if parsed.background:

        def submit() -> ResponseObject:
            details = msgspec.json.encode(parsed.echo)
            parts = map(
                msgspec.json.encode, _identity(model.adapter(parsed.model) or model.name, admitted, parsed.echo)
            )
            batch = gateway.store.ingest.submit(
                caller.key,
                model.name,
                [NewItem(admitted)],
                requested_model=parsed.model,
                idempotency=idempotency_of(request, parts),
                reserve_bytes=gateway.settings.min_free_mb * MB,
                origin=OpenAIOrigin("response", details),
                schedule=Schedule(window_s=parsed.window_s),
            )
            return _stored_response(gateway.store, batch)

        return json_response(await caller.query(submit))
    answer, meta = (
        gateway.sync.generate(caller.key, model.name, [admitted], options),
        caller.response_meta(parsed.model, options.tier),
    )
    if options.stream:
        return DeltaResponse.streamed(answer, ResponseEventWriter(meta, parsed.echo), options.tier)
    return DeltaResponse.whole(answer, lambda generation: response_object(meta, parsed.echo, generation))


@router.get("/{response_id}", openapi_extra=route_spec(ResponseObject, OpenAIErrorBody))
@threaded
def get_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise field_error(("stream",), "is not supported here; poll the response")
    caller = Caller.of(request)
    return json_response(_stored_response(caller.gateway.store, _find(caller, response_id)))


@router.post("/{response_id}/cancel", openapi_extra=route_spec(ResponseObject, OpenAIErrorBody))
@threaded
def cancel_response(response_id: str, request: Request) -> Response:
    """A response that has already ended stays as it is."""
    caller = Caller.of(request)
    store = caller.gateway.store
    store.batches.cancel(caller.key.account, _find(caller, response_id).id)
    return json_response(_stored_response(store, _find(caller, response_id)))


@router.delete("/{response_id}", openapi_extra=route_spec(DeletedResponse, OpenAIErrorBody))
@threaded
def delete_response(response_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    caller.gateway.store.batches.delete(caller.key.account, _find(caller, response_id).id)
    return json_response(DeletedResponse(response_id))


def _identity(model: str, request: ModelRequest, echo: object) -> list[object]:
    """What a repeated submit must share. Its digest is stored, so every release must give the same one."""
    fields = request.forwarded.fields if request.forwarded else {}
    unknown = [field for field in fields.items() if field[0] not in ChatFields.model_fields]
    if isinstance(request, GenerateRequest) and (tools := request.tools):  # `strict` is in the echo.
        offered = tuple(replace(tool, strict=False) for tool in tools.offered)
        request = replace(request, tools=replace(tools, offered=offered))
    return [model, request_record(replace(request, forwarded=None)), echo, *unknown]


def _find(caller: Caller, response_id: str) -> Batch:
    if batch := caller.gateway.store.batches.find_by_api(
        "response", caller.key.account, batch_id_of("resp", response_id)
    ):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No response has this id; only those with `background` are stored.")


def _stored_response(store: Store, batch: Batch) -> ResponseObject:
    meta, echo = (
        ResponseMeta(batch.id, int(batch.created_at), batch.requested_model, "flex"),
        msgspec.json.decode(batch.details or b""),
    )
    if batch.status is not BatchStatus.ENDED:
        return response_object(meta, echo, "in_progress" if batch.status is BatchStatus.RUNNING else "queued")
    (result,) = store.batches.results_in_order(batch.account, batch.id)
    assert not isinstance(result.outcome, PoolingOutput), "its request was a chat"
    return response_object(meta, echo, result.outcome)

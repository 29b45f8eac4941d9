"""OpenAI's Responses API. A background response is a batch of one."""

import asyncio

import msgspec
from fastapi import APIRouter, Request, Response

from slackwater.app.exchange import Answer, Caller, idempotency_of, json_response, manner_of, read_json
from slackwater.app.openapi import described
from slackwater.core.errors import Kind, RequestError
from slackwater.core.records import request_record
from slackwater.core.results import Encoding
from slackwater.protocol.answers import Stamp
from slackwater.protocol.errors import OpenAIErrorBody
from slackwater.protocol.ids import batch_id_of
from slackwater.protocol.reading import MB, refusal
from slackwater.protocol.response_objects import DeletedResponse, ResponseEventWriter, ResponseObject, response_object
from slackwater.protocol.responses import ResponseRequest, parse_response
from slackwater.store import Store
from slackwater.store.types import Batch, BatchStatus, NewItem, Origin

router = APIRouter(prefix="/v1/responses", tags=["OpenAI"])


@router.post(
    "",
    openapi_extra=described(
        ResponseObject,
        OpenAIErrorBody,
        body=ResponseRequest,
        examples={"queued": {"model": "MODEL", "input": "Name a fruit.", "background": True}},
    ),
)
async def create_response(request: Request) -> Response:
    caller, asked = Caller.of(request), await read_json(request, parse_response)
    gateway, manner, model = caller.gateway, manner_of(request, asked.manner), await caller.model(asked.model)
    admitted = await gateway.admission.admit_async(asked.model, model, asked.request)
    if asked.background:

        def submit() -> ResponseObject:
            details = msgspec.json.encode(asked.echo)
            # Their digest is stored, and a repeat that reaches a later release must give the same one.
            parts = map(msgspec.json.encode, (model.name, request_record(admitted), asked.echo))
            batch = gateway.store.ingest.submit(
                caller.key,
                model.name,
                [NewItem(admitted)],
                requested_model=asked.model,
                idempotency=idempotency_of(request, parts),
                reserve_bytes=gateway.settings.min_free_mb * MB,
                origin=Origin("response", details, asked.window_s),
            )
            return _shown(gateway.store, batch)

        return json_response(await asyncio.to_thread(submit))
    answer, stamp = (
        gateway.sync.generate(caller.key, model.name, [admitted], manner),
        caller.stamp(asked.model, manner.tier),
    )
    if manner.stream:
        return Answer.streamed(answer, ResponseEventWriter(stamp, asked.echo), manner.tier)
    return Answer.whole(answer, lambda generation: response_object(stamp, asked.echo, generation))


@router.get("/{response_id}", openapi_extra=described(ResponseObject, OpenAIErrorBody))
def get_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise refusal(("stream",), "is not supported here; poll the response")
    caller = Caller.of(request)
    return json_response(_shown(caller.gateway.store, _find(caller, response_id)))


@router.post("/{response_id}/cancel", openapi_extra=described(ResponseObject, OpenAIErrorBody))
def cancel_response(response_id: str, request: Request) -> Response:
    """One that has ended stays as it is."""
    caller = Caller.of(request)
    store = caller.gateway.store
    return json_response(_shown(store, store.batches.cancel(caller.key.account, _find(caller, response_id).id)))


@router.delete("/{response_id}", openapi_extra=described(DeletedResponse, OpenAIErrorBody))
def delete_response(response_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    caller.gateway.store.batches.delete(caller.key.account, _find(caller, response_id).id)
    return json_response(DeletedResponse(response_id))


def _find(caller: Caller, response_id: str) -> Batch:
    if batch := caller.gateway.store.batches.made_by("response", caller.key.account, batch_id_of("resp", response_id)):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No response has this id; only those with `background` are stored.")


def _shown(store: Store, batch: Batch) -> ResponseObject:
    stamp, echo = (
        Stamp(batch.id, int(batch.created_at), batch.requested_model, "flex"),
        msgspec.json.decode(batch.details or b""),
    )
    if batch.status is not BatchStatus.ENDED:
        return response_object(stamp, echo, "in_progress" if batch.status is BatchStatus.RUNNING else "queued")
    (result,) = store.batches.results_in_order(batch.account, batch.id)
    assert not isinstance(result.outcome, Encoding), "its request was a chat"
    return response_object(stamp, echo, result.outcome)

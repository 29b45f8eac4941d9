"""Workers AI's `ai/run`."""

import hashlib
from collections.abc import Iterator
from fnmatch import fnmatchcase

from fastapi import APIRouter, Request, Response

from slackwater.app.admission import admit, admit_live
from slackwater.app.exchange import Answer, Caller, Upload, json_response, manner_of
from slackwater.app.openapi import described, parameter
from slackwater.app.routes.batches import poll
from slackwater.core.logs import request_log
from slackwater.core.requests import EncodeRequest
from slackwater.protocol.answers import ChatChunk, ResponseChunk
from slackwater.protocol.batches import Finished, Pending, Queued
from slackwater.protocol.encodings import EncodeInput, EncodeOutput
from slackwater.protocol.errors import ErrorEnvelope
from slackwater.protocol.generation import AFFINITY_HEADER, Manner
from slackwater.protocol.reading import MB, refusal
from slackwater.protocol.streams import ChatWriter, ResponseWriter
from slackwater.protocol.workers_ai import (
    Envelope,
    Poll,
    PollBody,
    RunInput,
    RunOutput,
    Submit,
    SubmitBody,
    Sync,
    parse_run,
    run_output,
)
from slackwater.store.types import Batch, Idempotency, NewItem, Webhook

router = APIRouter(tags=["Workers AI"])

_MAX_IDEMPOTENCY_KEY = 255


@router.post(
    "/run/{model:path}",
    summary="Run a request, submit a batch, or poll one",
    openapi_extra=described(
        [Envelope[RunOutput], Envelope[EncodeOutput], Envelope[Pending], Envelope[Finished]],
        ErrorEnvelope,
        body=RunInput | EncodeInput | SubmitBody | PollBody,
        examples={
            "sync": {"prompt": "Name a fruit.", "max_tokens": 32},
            "submit": {"queueRequest": True, "requests": [{"prompt": "Name a fruit.", "external_reference": "a"}]},
            "embed": {"text": ["A pear.", "A river."]},
            "poll": {"request_id": "the id that the submit returned"},
        },
        accepted=Envelope[Queued],
        events=[ResponseChunk, ChatChunk],
        parameters=[
            parameter("queueRequest", "query", "boolean", "Queue the work and answer at once."),
            parameter("rejectIfBusy", "query", "boolean", "Answer 429 instead of waiting for a slot."),
            parameter("Idempotency-Key", "header", "string", "A submit that repeats it gets the first batch again."),
            parameter(AFFINITY_HEADER, "header", "string", "Sync requests with equal values reach the same replica."),
        ],
    ),
)
async def run(model: str, request: Request) -> Response:
    caller = Caller.of(request)
    settings, query = caller.gateway.settings, request.query_params
    upload = await Upload.read(request, settings.max_body_mb)
    match await upload.parse(lambda pause: parse_run(upload.chunks, query, settings, pause)):
        case Sync() as sync:
            return await _answer(caller, model, sync, manner_of(request, sync.manner))
        case Submit() as submit:
            return await _submit(caller, model, submit, upload, request.headers.get("idempotency-key"))
        case Poll(request_id):
            return await poll(caller, request_id)


async def _answer(caller: Caller, name: str, sync: Sync, manner: Manner) -> Response:
    gateway, model, stamp = caller.gateway, await caller.model(name), caller.stamp(name)
    request = await admit_live(gateway, name, model, sync.request)
    answer = gateway.sync.generate(caller.key, model.name, [request], manner)
    if not manner.stream or isinstance(request, EncodeRequest):
        return Answer.whole(answer, lambda whole: Envelope(run_output(stamp, whole)))
    sampling = request.sampling
    needs_choices = sampling.n > 1 or sampling.logprobs is not None or request.tools or model.abilities.reasoning
    if needs_choices or any(fnmatchcase(name, pattern) for pattern in gateway.settings.stream_choices):
        return Answer.streamed(answer, ChatWriter(stamp, sampling.n, include_usage=True))
    return Answer.streamed(answer, ResponseWriter())


async def _submit(caller: Caller, name: str, submit: Submit, upload: Upload, idempotency_key: str | None) -> Response:
    gateway = caller.gateway
    model = await caller.model(name)
    if idempotency_key is not None and not 1 <= len(idempotency_key) <= _MAX_IDEMPOTENCY_KEY:
        raise refusal(("Idempotency-Key",), f"must have 1 to {_MAX_IDEMPOTENCY_KEY} characters; send a UUID")
    webhook = None
    if submit.webhook_url is not None:
        gateway.guard.check(submit.webhook_url, trusted=caller.key.admin)
        webhook = Webhook(submit.webhook_url, submit.webhook_secret)

    def store() -> Batch:
        pause = gateway.pacer.start(upload.began)

        def items() -> Iterator[NewItem]:
            for index, (request, reference) in enumerate(submit.items):
                yield NewItem(admit(gateway, name, model, request, ("requests", index)), reference)
                pause()

        idempotency = None
        if idempotency_key is not None:
            digest = hashlib.sha256(model.name.encode() + b"\0")
            for chunk in upload.chunks:
                digest.update(chunk)
                pause()
            idempotency = Idempotency(idempotency_key, digest.digest())
        upload.chunks.clear()
        return gateway.store.ingest.submit(
            caller.key,
            model.name,
            items(),
            requested_model=name,
            idempotency=idempotency,
            webhook=webhook,
            pause=pause,
            reserve_bytes=gateway.settings.min_free_mb * MB,
            task=model.abilities.task,
        )

    batch = await upload.in_thread(store)
    request_log.info("queued", extra={"fields": {"batch": batch.id, "model": model.name, "items": batch.total}})
    return json_response(Envelope(Queued("queued", batch.id, batch.requested_model)), 202)

"""Workers AI's `ai/run`, over REST and from the binding."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from fastapi import APIRouter, Request, Response

from slackwater.app.exchange import Answer, Caller, Upload, idempotency_of, json_response, manner_of
from slackwater.app.openapi import described, parameter
from slackwater.app.routes.batches import Wrap, poll
from slackwater.core.logs import request_log
from slackwater.core.requests import EncodeRequest
from slackwater.protocol.answers import ChatChunk, ResponseChunk
from slackwater.protocol.batches import Finished, Pending, Queued
from slackwater.protocol.encodings import EncodeInput, EncodeOutput
from slackwater.protocol.errors import ErrorEnvelope
from slackwater.protocol.generation import AFFINITY_HEADER, Manner
from slackwater.protocol.reading import MB
from slackwater.protocol.streams import ChatWriter, ResponseWriter
from slackwater.protocol.workers_ai import (
    BindingBody,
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
from slackwater.store.types import Batch, NewItem, Webhook

router = APIRouter(tags=["Workers AI"])

binding = APIRouter(tags=["Workers AI"])

_MODEL_HEADER = "cf-consn-model-id"
_BINDING = described(
    [RunOutput, EncodeOutput, Pending, Finished],
    ErrorEnvelope,
    body=BindingBody,
    accepted=Queued,
    events=[ResponseChunk, ChatChunk],
    parameters=[parameter(_MODEL_HEADER, "header", "string", "The model.")],
)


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
    return await _run(request, model, Envelope)


@binding.post("/run", openapi_extra=_BINDING)
@binding.post("/ai-gateway/run", include_in_schema=False)
async def run_for_binding(request: Request) -> Response:
    """What `env.AI.run` sends in workerd: the input is under `inputs`, and the answer has no envelope."""
    name = request.headers.get(_MODEL_HEADER, "")
    if name not in Caller.of(request).gateway.directory.models:
        name = name.partition(":")[2] or name  # Its option `prefix` goes before a colon.
    return await _run(request, name, lambda result: result, within="inputs")


async def _run(request: Request, name: str, wrap: Wrap, within: str | None = None) -> Response:
    caller = Caller.of(request)
    settings, query = caller.gateway.settings, request.query_params
    upload = await Upload.read(request, settings.max_body_mb)
    match await upload.parse(lambda pause: parse_run(upload.chunks, query, settings, pause, within)):
        case Sync() as sync:
            return await _answer(caller, name, sync, manner_of(request, sync.manner), wrap)
        case Submit() as submit:
            batch = await _submit(request, name, submit, upload)
            return json_response(wrap(Queued("queued", batch.id, batch.requested_model)), 202)
        case Poll(request_id):
            return await poll(caller, request_id, wrap)


async def _answer(caller: Caller, name: str, sync: Sync, manner: Manner, wrap: Wrap) -> Response:
    gateway, model, stamp = caller.gateway, await caller.model(name), caller.stamp(name)
    request = await gateway.admission.admit_async(name, model, sync.request)
    answer = gateway.sync.generate(caller.key, model.name, [request], manner)
    if not manner.stream or isinstance(request, EncodeRequest):
        return Answer.whole(answer, lambda whole: wrap(run_output(stamp, whole)))
    sampling = request.sampling
    needs_choices = sampling.n > 1 or sampling.logprobs is not None or request.tools or model.abilities.reasoning
    if needs_choices or any(fnmatchcase(name, pattern) for pattern in gateway.settings.stream_choices):
        return Answer.streamed(answer, ChatWriter(stamp, sampling.n, include_usage=True), manner.tier)
    return Answer.streamed(answer, ResponseWriter(), manner.tier)


async def _submit(request: Request, name: str, submit: Submit, upload: Upload) -> Batch:
    caller = Caller.of(request)
    gateway, model = caller.gateway, await caller.model(name)
    webhook = None
    if submit.webhook_url is not None:
        gateway.guard.check(submit.webhook_url, trusted=caller.key.admin)
        webhook = Webhook(submit.webhook_url, submit.webhook_secret)

    def store() -> Batch:
        pause = gateway.pacer.start(upload.began)

        def parts() -> Iterator[bytes]:
            for part in (model.name.encode() + b"\0", *upload.chunks):
                yield part
                pause()

        def items() -> Iterator[NewItem]:
            for index, (asked, reference) in enumerate(submit.items):
                yield NewItem(gateway.admission.admit(name, model, asked, ("requests", index)), reference)
                pause()

        idempotency = idempotency_of(request, parts())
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
    return batch

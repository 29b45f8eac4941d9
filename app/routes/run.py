"""Workers AI's `ai/run`, over REST and from the binding."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from fastapi import APIRouter, Request, Response
from msgspec import UNSET

from slackwater.app.batches.pacing import Pause
from slackwater.app.batches.results import budget_warning
from slackwater.app.bodies import RequestBody
from slackwater.app.http_io import Caller, DeltaResponse, idempotency_of, json_response, request_options
from slackwater.app.openapi import parameter, route_spec
from slackwater.app.routes.batches import Wrap, poll
from slackwater.core.logs import request_log
from slackwater.core.requests import EncodeRequest
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.options import AFFINITY_HEADER, RequestOptions
from slackwater.protocol.openai.completion_objects import ChatChunk
from slackwater.protocol.openai.streams import ChatWriter
from slackwater.protocol.workers_ai.batches import Finished, Pending, Queued
from slackwater.protocol.workers_ai.embeddings import EncodeInput, EncodeOutput
from slackwater.protocol.workers_ai.run import (
    BindingBody,
    Envelope,
    ParsedPoll,
    ParsedSubmit,
    ParsedSync,
    PollBody,
    RunInput,
    RunOutput,
    SubmitBody,
    parse_run,
    run_output,
)
from slackwater.protocol.workers_ai.streams import LegacyWriter, ResponseChunk
from slackwater.store import StoreUnavailable
from slackwater.store.types import Batch, NewItem, Webhook

router = APIRouter(tags=["Workers AI"])

binding = APIRouter(tags=["Workers AI"])

_MODEL_HEADER = "cf-consn-model-id"
_BINDING = route_spec(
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
    openapi_extra=route_spec(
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
        name = name.partition(":")[2] or name  # The binding's `prefix` option is sent as `prefix:model`.
    return await _run(request, name, lambda result: result, within="inputs")


async def _run(request: Request, name: str, wrap: Wrap, within: str | None = None) -> Response:
    caller = Caller.of(request)
    settings, query = caller.gateway.settings, request.query_params
    queued = query.get("queueRequest", "").lower() in ("true", "1")
    body = await RequestBody.read(request, settings.max_body_mb, queued=queued)
    body.treat_as_bulk_if_it_has(b'"requests"', b'"queueRequest"')
    async with body.turn():
        parsed = await body.parse(lambda chunks, pause: parse_run(chunks, query, settings, pause, within))
        if isinstance(parsed, ParsedSubmit):
            batch = await _submit(request, name, parsed, body)
            warning = budget_warning(caller.key) or await _deadline_warning(caller, batch)
            return json_response(wrap(Queued("queued", batch.id, batch.requested_model, warning or UNSET)), 202)
        await body.keep(parsed)
    if isinstance(parsed, ParsedPoll):
        return await poll(caller, parsed.request_id, wrap)
    options = request_options(request, parsed.request_options)
    return await _answer(caller, name, parsed, options, trace_headers(request.headers), wrap)


async def _deadline_warning(caller: Caller, batch: Batch) -> str | None:
    """The batch is stored, so its submit must succeed even if the store now fails."""
    if batch.deadline is not None:
        with suppress(StoreUnavailable):
            return (await caller.query(caller.gateway.store.outlook.of, [batch]))[batch.id].warning
    return None


async def _answer(
    caller: Caller, name: str, sync: ParsedSync, options: RequestOptions, trace: dict[str, str], wrap: Wrap
) -> Response:
    gateway, model, meta = caller.gateway, await caller.model(name), caller.response_meta(name)
    request = await gateway.admission.admit_async(caller.key.account, name, model, sync.request, trace)
    answer = gateway.sync.generate(caller.key, model.name, [request], options)
    if not options.stream or isinstance(request, EncodeRequest):
        return DeltaResponse.whole(answer, lambda whole: wrap(run_output(meta, whole)))
    sampling = request.sampling
    needs_choices = sampling.n > 1 or sampling.logprobs is not None or request.tools or model.capabilities.reasoning
    if needs_choices or any(fnmatchcase(name, pattern) for pattern in gateway.settings.stream_choices):
        return DeltaResponse.streamed(answer, ChatWriter(meta, sampling.n, include_usage=True), options.tier)
    return DeltaResponse.streamed(answer, LegacyWriter(), options.tier)


async def _submit(request: Request, name: str, submit: ParsedSubmit, body: RequestBody) -> Batch:
    caller = Caller.of(request)
    gateway, model, trace = caller.gateway, await caller.model(name), trace_headers(request.headers)
    webhook = None
    if submit.webhook_url is not None:
        gateway.guard.check(submit.webhook_url, trusted=caller.key.admin)
        webhook = Webhook(submit.webhook_url, submit.webhook_secret)

    def store(pause: Pause) -> Batch:
        def parts() -> Iterator[bytes]:
            for part in ((model.adapter(name) or model.name).encode() + b"\0", *body.chunks):
                yield part
                pause()

        def items() -> Iterator[NewItem]:
            for index, (item, reference) in enumerate(submit.items):
                admitted = gateway.admission.admit(caller.key.account, name, model, item, trace, ("requests", index))
                yield NewItem(admitted, reference)
                pause()

        idempotency = idempotency_of(request, parts())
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
            task=model.capabilities.task,
            schedule=submit.schedule,
        )

    batch = await body.store(store)
    request_log.info("queued", extra={"fields": {"batch": batch.id, "model": model.name, "items": batch.total}})
    return batch

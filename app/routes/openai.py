"""OpenAI's chat completions, completions, embeddings and models, and rerank."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from slackwater.app.bodies import read_live_json
from slackwater.app.http_io import Caller, DeltaResponse, json_response, request_options
from slackwater.app.openapi import route_spec
from slackwater.core.requests import EncodeRequest
from slackwater.core.results import Generation, PoolingOutput
from slackwater.protocol.common.capabilities import capability_names
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.openai.completion_objects import (
    ChatChunk,
    ChatCompletion,
    ResponseMeta,
    TextCompletion,
    chat_completion,
    text_completion,
)
from slackwater.protocol.openai.completions import (
    ChatCompletionRequest,
    CompletionRequest,
    ParsedCompletion,
    parse_chat,
    parse_completion,
)
from slackwater.protocol.openai.embeddings import (
    EmbeddingList,
    EmbeddingRequest,
    Ranking,
    RerankRequest,
    embedding_list,
    parse_embedding,
    parse_rerank,
    ranking,
)
from slackwater.protocol.openai.models import ModelList, ModelObject
from slackwater.protocol.openai.streams import ChatWriter, TextWriter
from slackwater.store.types import Model

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post(
    "/chat/completions",
    openapi_extra=route_spec(
        ChatCompletion,
        OpenAIErrorBody,
        body=ChatCompletionRequest,
        examples={"chat": {"model": "MODEL", "messages": [{"role": "user", "content": "Name a fruit."}]}},
        events=ChatChunk,
    ),
)
async def complete_chat(request: Request) -> Response:
    return await _answer(request, await read_live_json(request, parse_chat), chat_completion, ChatWriter)


@router.post(
    "/completions",
    openapi_extra=route_spec(
        TextCompletion,
        OpenAIErrorBody,
        body=CompletionRequest,
        examples={"text": {"model": "MODEL", "prompt": "Once upon a time", "max_tokens": 32}},
        events=TextCompletion,
    ),
)
async def complete_text(request: Request) -> Response:
    return await _answer(request, await read_live_json(request, parse_completion), text_completion, TextWriter)


async def _answer(
    request: Request,
    completion: ParsedCompletion,
    render: Callable[[ResponseMeta, Generation], object],
    writer: type[ChatWriter | TextWriter],
) -> Response:
    caller = Caller.of(request)
    options, model = request_options(request, completion.request_options), await caller.model(completion.model)
    trace = trace_headers(request.headers)
    requests = [
        await caller.gateway.admission.admit_async(caller.key.account, completion.model, model, each, trace)
        for each in completion.requests
    ]
    answer = caller.gateway.sync.generate(caller.key, model.name, requests, options)
    meta = caller.response_meta(completion.model, options.tier)
    if options.stream:
        return DeltaResponse.streamed(answer, writer(meta, completion.choices, completion.include_usage), options.tier)
    return DeltaResponse.whole(answer, lambda generation: render(meta, generation))


@router.post(
    "/embeddings",
    openapi_extra=route_spec(
        EmbeddingList, OpenAIErrorBody, body=EmbeddingRequest, examples={"one": {"model": "MODEL", "input": "A pear."}}
    ),
)
async def embed(request: Request) -> Response:
    body, encode_request = await read_live_json(request, parse_embedding)
    return await _encode(request, body, encode_request, partial(embedding_list, body.model))


@router.post("/rerank", openapi_extra=route_spec(Ranking, OpenAIErrorBody, body=RerankRequest))
async def rerank(request: Request) -> Response:
    """OpenAI has no such route. This is the shape that Cohere, Jina, vLLM and llama.cpp share."""
    body, encode_request = await read_live_json(request, parse_rerank)
    return await _encode(request, body, encode_request, partial(ranking, body))


async def _encode(
    request: Request,
    body: EmbeddingRequest | RerankRequest,
    encode_request: EncodeRequest,
    render: Callable[[PoolingOutput], object],
) -> Response:
    caller = Caller.of(request)
    options, model = request_options(request, body.request_options), await caller.model(body.model)
    trace = trace_headers(request.headers)
    admitted = caller.gateway.admission.admit(caller.key.account, body.model, model, encode_request, trace)
    answer = caller.gateway.sync.generate(caller.key, model.name, [admitted], options)
    return DeltaResponse.whole(answer, render)


@router.get("/models", openapi_extra=route_spec(ModelList, OpenAIErrorBody))
async def list_models(request: Request) -> Response:
    """Every model, alias and LoRA adapter, whether or not a worker is up."""
    caller = Caller.of(request)
    await caller.gateway.directory.refresh()
    models = caller.gateway.directory.models_for(caller.key)
    return json_response(ModelList([_model_object(name, model) for name, model in models.items()]))


@router.get("/models/{model:path}", openapi_extra=route_spec(ModelObject, OpenAIErrorBody))
async def get_model(model: str, request: Request) -> Response:
    return json_response(_model_object(model, await Caller.of(request).model(model)))


def _model_object(name: str, model: Model) -> ModelObject:
    return ModelObject(
        name, int(model.created_at), model.context_length, capabilities=capability_names(model.capabilities)
    )

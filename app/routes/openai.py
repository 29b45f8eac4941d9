"""OpenAI's chat completions, completions, embeddings and models, and rerank."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from slackwater.app.exchange import Answer, Caller, json_response, manner_of, read_json
from slackwater.app.openapi import described
from slackwater.core.requests import EncodeRequest
from slackwater.core.results import Encoding, Generation
from slackwater.protocol.answers import (
    ChatChunk,
    ChatCompletion,
    Stamp,
    TextCompletion,
    chat_completion,
    text_completion,
)
from slackwater.protocol.catalogue import ModelList, ModelObject, capabilities
from slackwater.protocol.encodings import (
    EmbeddingList,
    EmbeddingRequest,
    Ranking,
    RerankRequest,
    embedding_list,
    parse_embedding,
    parse_rerank,
    ranking,
)
from slackwater.protocol.errors import OpenAIErrorBody
from slackwater.protocol.openai import (
    ChatCompletionRequest,
    Completion,
    CompletionRequest,
    parse_chat,
    parse_completion,
)
from slackwater.protocol.streams import ChatWriter, TextWriter
from slackwater.store.types import Model

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post(
    "/chat/completions",
    openapi_extra=described(
        ChatCompletion,
        OpenAIErrorBody,
        body=ChatCompletionRequest,
        examples={"chat": {"model": "MODEL", "messages": [{"role": "user", "content": "Name a fruit."}]}},
        events=ChatChunk,
    ),
)
async def complete_chat(request: Request) -> Response:
    return await _answer(request, await read_json(request, parse_chat), chat_completion, ChatWriter)


@router.post(
    "/completions",
    openapi_extra=described(
        TextCompletion,
        OpenAIErrorBody,
        body=CompletionRequest,
        examples={"text": {"model": "MODEL", "prompt": "Once upon a time", "max_tokens": 32}},
        events=TextCompletion,
    ),
)
async def complete_text(request: Request) -> Response:
    return await _answer(request, await read_json(request, parse_completion), text_completion, TextWriter)


async def _answer(
    request: Request,
    completion: Completion,
    render: Callable[[Stamp, Generation], object],
    writer: type[ChatWriter | TextWriter],
) -> Response:
    caller = Caller.of(request)
    manner, model = manner_of(request, completion.manner), await caller.model(completion.model)
    requests = [
        await caller.gateway.admission.admit_async(completion.model, model, each) for each in completion.requests
    ]
    answer = caller.gateway.sync.generate(caller.key, model.name, requests, manner)
    stamp = caller.stamp(completion.model, manner.tier)
    if manner.stream:
        return Answer.streamed(answer, writer(stamp, completion.choices, completion.include_usage), manner.tier)
    return Answer.whole(answer, lambda generation: render(stamp, generation))


@router.post(
    "/embeddings",
    openapi_extra=described(
        EmbeddingList, OpenAIErrorBody, body=EmbeddingRequest, examples={"one": {"model": "MODEL", "input": "A pear."}}
    ),
)
async def embed(request: Request) -> Response:
    return await _encode(request, *await read_json(request, parse_embedding), embedding_list)


@router.post("/rerank", openapi_extra=described(Ranking, OpenAIErrorBody, body=RerankRequest))
async def rerank(request: Request) -> Response:
    """OpenAI has no such route. This is the shape that Cohere, vLLM and llama.cpp share."""
    return await _encode(request, *await read_json(request, parse_rerank), ranking)


async def _encode(
    request: Request,
    body: EmbeddingRequest | RerankRequest,
    asked: EncodeRequest,
    render: Callable[[str, Encoding], object],
) -> Response:
    caller = Caller.of(request)
    manner, model = manner_of(request, body.manner), await caller.model(body.model)
    answer = caller.gateway.sync.generate(
        caller.key, model.name, [caller.gateway.admission.admit(body.model, model, asked)], manner
    )
    return Answer.whole(answer, lambda encoding: render(body.model, encoding))


@router.get("/models", openapi_extra=described(ModelList, OpenAIErrorBody))
async def list_models(request: Request) -> Response:
    """Every model and alias, whether or not a worker is up."""
    caller = Caller.of(request)
    await caller.gateway.directory.refresh()
    models = caller.gateway.directory.models_for(caller.key)
    return json_response(ModelList([_listed(name, model) for name, model in models.items()]))


@router.get("/models/{model:path}", openapi_extra=described(ModelObject, OpenAIErrorBody))
async def get_model(model: str, request: Request) -> Response:
    return json_response(_listed(model, await Caller.of(request).model(model)))


def _listed(name: str, model: Model) -> ModelObject:
    return ModelObject(name, int(model.created_at), model.context_length, capabilities=capabilities(model.abilities))

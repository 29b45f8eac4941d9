"""OpenAI's chat completions, completions and models."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from slackwater.app.exchange import Answer, Caller, json_response, manner_of, read_json
from slackwater.app.openapi import described
from slackwater.core.results import Generation
from slackwater.protocol.answers import (
    ChatChunk,
    ChatCompletion,
    Stamp,
    TextCompletion,
    chat_completion,
    text_completion,
)
from slackwater.protocol.catalogue import ModelList, ModelObject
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
    answer = caller.gateway.sync.generate(caller.key, model.name, completion.requests, manner)
    stamp = caller.stamp(completion.model)
    if manner.stream:
        return Answer.streamed(answer, writer(stamp, completion.choices, completion.include_usage))
    return Answer.whole(answer, lambda generation: render(stamp, generation))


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
    return ModelObject(name, int(model.created_at), model.context_length)

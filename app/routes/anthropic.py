"""Anthropic's Messages API, its token counts, and the models in its format."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope

from slackwater.app.bodies import read_live_json
from slackwater.app.http_io import Caller, DeltaResponse, json_response, request_options
from slackwater.app.middleware import speaks_anthropic
from slackwater.app.openapi import route_spec
from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Request as ModelRequest
from slackwater.protocol.anthropic.errors import AnthropicErrorBody
from slackwater.protocol.anthropic.objects import (
    MessageObject,
    ModelInfoObject,
    TokenCount,
    cursor_page,
    empty_message,
    message_object,
)
from slackwater.protocol.anthropic.requests import (
    CountTokensRequest,
    MessageRequest,
    ParsedMessage,
    parse_count,
    parse_message,
)
from slackwater.protocol.anthropic.streams import MessageEventWriter
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.internal import TokenizerRequest
from slackwater.store.types import Model


class _AnthropicOnlyRoute(APIRoute):
    """For a path that OpenAI's API has too."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if speaks_anthropic(scope) else (Match.NONE, {})


router = APIRouter(prefix="/v1/messages", tags=["Anthropic"])
models = APIRouter(prefix="/v1/models", route_class=_AnthropicOnlyRoute, include_in_schema=False)

_EXAMPLE = {"model": "MODEL", "messages": [{"role": "user", "content": "Name a fruit."}]}


@router.post(
    "",
    openapi_extra=route_spec(
        MessageObject, AnthropicErrorBody, body=MessageRequest, examples={"chat": _EXAMPLE | {"max_tokens": 32}}
    ),
)
async def create_message(request: Request) -> Response:
    """With `stream`, the answer is Anthropic's events, from `message_start` to `message_stop`."""
    caller, parsed = Caller.of(request), await read_live_json(request, parse_message)
    options, model = request_options(request, parsed.request_options), await caller.model(parsed.model)
    admitted = await _admit(caller, parsed, model, trace_headers(request.headers))
    answer = caller.gateway.sync.generate(caller.key, model.name, [admitted], options)
    if options.stream:
        return DeltaResponse.streamed(answer, MessageEventWriter(caller.request_id, parsed.model), options.tier)
    render = empty_message if parsed.cache_only else message_object
    return DeltaResponse.whole(answer, partial(render, caller.request_id, parsed.model))


@router.post(
    "/count_tokens",
    openapi_extra=route_spec(TokenCount, AnthropicErrorBody, body=CountTokensRequest, examples={"chat": _EXAMPLE}),
)
async def count_tokens(request: Request) -> Response:
    """The tokens of the prompt as the model gets it: with its chat template, tools and images."""
    caller, parsed = Caller.of(request), await read_live_json(request, parse_count)
    model = await caller.model(parsed.model)
    call = TokenizerRequest.count(await _admit(caller, parsed, model, {}))
    answer = caller.gateway.sync.tokenize(caller.key, model.name, call)
    return DeltaResponse.whole(answer, lambda whole: TokenCount(int(whole.choices[0].text)))


async def _admit(caller: Caller, parsed: ParsedMessage, model: Model, trace: Mapping[str, str]) -> ModelRequest:
    request = parsed.request_for(model.capabilities, model.context_length)
    try:
        return await caller.gateway.admission.admit_async(caller.key.account, parsed.model, model, request, trace)
    except RequestError as error:
        raise parsed.reworded(error) from None


@models.get("")
async def list_anthropic_models(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    after_id: str | None = None,
    before_id: str | None = None,
) -> Response:
    """The models that can answer a message, with their aliases and LoRA adapters."""
    caller = Caller.of(request)
    await caller.gateway.directory.refresh()
    listed = caller.gateway.directory.models_for(caller.key)
    names = [name for name, model in listed.items() if model.capabilities.task == "generate"]
    for field, name in (("after_id", after_id), ("before_id", before_id)):
        if name is not None and name not in names:
            raise field_error((field,), "is not the id of a model; start from the first page", Kind.NOT_FOUND)
    names = names[names.index(after_id) + 1 if after_id else 0 : names.index(before_id) if before_id else None]
    page = names[-limit:] if before_id else names[:limit]
    return json_response(cursor_page([_model_info(name, listed[name]) for name in page], len(names) > limit))


@models.get("/{model:path}")
async def get_anthropic_model(model: str, request: Request) -> Response:
    return json_response(_model_info(model, await Caller.of(request).model(model)))


def _model_info(name: str, model: Model) -> ModelInfoObject:
    created_at = datetime.fromtimestamp(int(model.created_at), UTC)
    return ModelInfoObject(name, name, created_at, model.context_length, model.context_length)

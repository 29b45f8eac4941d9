"""`/tokenize` and `/detokenize`, which the model's attached server answers in its own format."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from slackwater.app.bodies import read_live_json
from slackwater.app.http_io import Caller, DeltaResponse
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.internal import TokenizerRequest, TokenizerRoute
from slackwater.protocol.openai.tokenization import DetokenizeBody, TokenizeBody, parse_tokenization
from slackwater.store.types import Model

router = APIRouter(tags=["Attached servers"])


@router.post(
    "/tokenize",
    openapi_extra=route_spec(
        dict[str, Any], OpenAIErrorBody, body=TokenizeBody, examples={"vLLM": {"model": "MODEL", "prompt": "A pear."}}
    ),
)
async def tokenize(request: Request) -> Response:
    """The body and the answer are those of the model's server: vLLM, SGLang or llama.cpp."""
    return await _forward(request, "/tokenize")


@router.post(
    "/detokenize",
    openapi_extra=route_spec(
        dict[str, Any], OpenAIErrorBody, body=DetokenizeBody, examples={"ids": {"model": "MODEL", "tokens": [49, 50]}}
    ),
)
async def detokenize(request: Request) -> Response:
    """The body and the answer are those of the model's server: vLLM, SGLang or llama.cpp."""
    return await _forward(request, "/detokenize")


async def _forward(request: Request, route: TokenizerRoute) -> Response:
    caller, parsed = Caller.of(request), await read_live_json(request, parse_tokenization)
    model = await (_only_model(caller) if parsed.model is None else caller.model(parsed.model))
    call = TokenizerRequest(route, msgspec.json.encode(parsed.fields), trace_headers(request.headers))
    answer = caller.gateway.sync.tokenize(caller.key, model.name, call)
    return DeltaResponse.whole(answer, lambda whole: msgspec.Raw(whole.choices[0].text))


async def _only_model(caller: Caller) -> Model:
    """llama.cpp's clients name no model."""
    directory = caller.gateway.directory
    if not directory.models:
        await directory.refresh()
    models = {model.name: model for model in directory.models_for(caller.key).values()}
    if len(models) != 1:
        raise field_error(("model",), "is missing; send one of the names that /v1/models lists")
    return models.popitem()[1]
